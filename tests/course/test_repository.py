"""The address of the repository, from --url or from git's origin."""

import subprocess

import pytest

from helpers.course import repository
from helpers.errors import UsageError

GITHUB = "https://github.com/ada/course"
UNREACHABLE = [
    "/home/ada/course",
    "../course",
    "./a.b:c/course",
    r"C:\Users\ada\course",
    "C:/Users/ada/course",
    "file:///home/ada/course",
    "git@work:ada/course.git",
    "http://localhost:3000/ada/course",
    "http://127.0.0.1/ada/course",
    "https://github.com",
    "https://ada:secret@github.com:port/ada/course",
    "https://github.com/ada/course/tree/main",
    'https://github.com/ada/my "course"',
]


def git(folder, *arguments):
    subprocess.run(["git", "-C", str(folder), *arguments], check=True, capture_output=True)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    git(tmp_path, "init")
    monkeypatch.setattr(repository, "CHECKOUT", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("remote", "expected"),
    [
        ("https://github.com/ada/course.git/", GITHUB),
        ("git+https://github.com/ada/course", GITHUB),
        ("https://ada:secret@github.com/ada/course.git", GITHUB),
        ("https://github.com/ada/course?token=secret#readme", GITHUB),
        ("git@github.com:ada/course.git", GITHUB),
        ("ssh://git@ssh.github.com:443/ada/course.git", GITHUB),
        ("ssh://git@git.example.org:2222/cs/llm/course.git", "https://git.example.org/cs/llm/course"),
        ("https://git.example.org:8443/ada/course", "https://git.example.org:8443/ada/course"),
    ],
)
def test_a_remote_becomes_a_web_address_without_credentials(checkout, remote, expected):
    assert repository.address(remote) == expected
    git(checkout, "remote", "add", "origin", remote)
    assert repository.address() == expected


@pytest.mark.parametrize("remote", UNREACHABLE)
def test_what_learners_cannot_reach_is_refused_as_a_flag_and_ignored_as_the_origin(checkout, remote):
    with pytest.raises(UsageError, match="--url none") as refusal:
        repository.address(remote)
    assert "secret" not in str(refusal.value)
    git(checkout, "remote", "add", "origin", remote)
    assert repository.address() is None


def test_only_the_checkouts_own_origin_counts_and_none_turns_it_off(checkout, monkeypatch):
    assert repository.address() is None
    git(checkout, "remote", "add", "origin", GITHUB)
    assert repository.address("none") is None
    (checkout / "unzipped").mkdir()
    monkeypatch.setattr(repository, "CHECKOUT", checkout / "unzipped")
    assert repository.address() is None


def test_a_file_is_linked_in_its_hosts_own_way():
    assert repository.file_link(GITHUB, "docs/a b.md#top") == f"{GITHUB}/blob/HEAD/docs/a%20b.md#top"
    assert repository.file_link("https://gitlab.example.org/a/b", "c") == "https://gitlab.example.org/a/b/-/blob/HEAD/c"
    assert repository.file_link("https://git.example.org/a/b", "c") == "https://git.example.org/a/b"
