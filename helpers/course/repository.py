"""The course's repository: asking git about it, and its web address, for the install lines and links."""

import re
import subprocess
from urllib.parse import quote, urlsplit

from helpers.course.lessons import CHECKOUT
from helpers.errors import UsageError

NO_URL = "none"
SSH_HOSTS = {"ssh.github.com": "github.com", "altssh.gitlab.com": "gitlab.com"}
FILE_PAGES = {"github": "blob/HEAD", "gitlab": "-/blob/HEAD", "bitbucket": "src/HEAD"}
"""What stands between a repository's address and a file's path, by a word in the host's name."""


def address(url: str | None = None) -> str | None:
    """The address that `--url` gives, or else git's origin, such as "https://github.com/owner/name".

    It never holds a user's name or a token. It is None for `--url none`, and for an origin that learners can't reach.
    """
    if url is None:
        return _web_address(_origin())
    if url.strip().lower() in ("", NO_URL):
        return None
    if found := _web_address(url):
        return found
    raise UsageError(  # The value is not repeated, since it may hold a token.
        "--url is not the address of a repository that learners can reach. "
        f"Pass the https or ssh address that `git clone` takes, with no branch or file after it, or `--url {NO_URL}`."
    )


def file_link(repository: str, path: str) -> str:
    """The page of a file, such as "docs/chat.md#limits". On a host of an unknown kind, the repository's own page."""
    words = (urlsplit(repository).hostname or "").split(".")
    pages = [page for word, page in FILE_PAGES.items() if word in words]
    return f"{repository}/{pages[0]}/{quote(path, safe='/#')}" if pages else repository


def git(*arguments: str) -> bytes:
    """What git prints in the course's checkout. The result is empty if there is no git, or no repository."""
    if not (CHECKOUT / ".git").exists():  # Otherwise git would answer for a repository in a folder above.
        return b""
    try:
        return subprocess.run(["git", "-C", str(CHECKOUT), *arguments], capture_output=True).stdout
    except OSError:
        return b""


def _origin() -> str:
    return git("remote", "get-url", "origin").decode(errors="replace")


def _web_address(remote: str) -> str | None:
    remote = remote.strip()
    if "://" not in remote:  # git's short form for ssh is user@host:path.
        remote = re.sub(r"^([^/:]+):/?", r"ssh://\1/", remote)
    try:
        parts = urlsplit(remote.removeprefix("git+"))
        host, port = parts.hostname or "", parts.port
    except ValueError:
        return None
    path = parts.path.rstrip("/").removesuffix(".git")
    # A host with no dot is a drive letter, an alias in the user's ssh settings, or this machine.
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)+", host) or host.startswith("127."):
        return None
    # These characters need no quoting in Markdown, Python or a shell.
    if not re.fullmatch(r"(/[\w.~%+-]+)+", path) or re.match(r"/[^/]+/.+/(tree|blob)/", path):
        return None
    if parts.scheme in ("http", "https"):
        return f"{parts.scheme}://{host}{f':{port}' if port else ''}{path}"
    return f"https://{SSH_HOSTS.get(host, host)}{path}" if parts.scheme in ("ssh", "git") else None
