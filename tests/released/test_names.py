import inspect
import runpy
import sys

import pytest

import helpers
from tests.released import commands, names, options, signatures
from tests.released.support import read_json


def breaks(recorded, describe_today):
    problems = []
    for path, old in recorded.items():
        try:
            new = describe_today(path)
        except (ImportError, AttributeError) as error:
            problems.append(f"{path} is gone: {error}")
            continue
        if names.VALUE not in (old, new):
            problems += [f"{path}: {problem}" for problem in signatures.breaks(old, new)]
        elif old != new:
            problems.append(f"{path} was {old}, and is {new}")
    return problems


def test_every_name_imports_and_takes_its_old_arguments(release):
    imported = read_json(release / "names.json")["imported"]

    def describe(path):
        owner, _, member = path.rpartition(".")
        if owner in imported and inspect.isclass(names.resolve(owner)):
            return names.describe_member(names.resolve(owner), member)
        return names.describe(names.resolve(path))

    assert breaks(imported, describe) == []


def test_every_returned_object_keeps_its_members(release, tmp_path):
    objects = names.returned_objects(tmp_path)

    def describe(path):
        owner, member = path.split(".")
        return names.describe_member(objects[owner], member)

    assert breaks(read_json(release / "names.json")["returned"], describe) == []


def test_a_usage_error_is_a_value_error():
    assert issubclass(helpers.UsageError, ValueError)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_every_runnable_module_still_reads_its_arguments(release, monkeypatch, capsys):
    """A module that has moved, and left only its imports behind, would do nothing and succeed."""
    for module in read_json(release / "names.json")["runnable"]:
        monkeypatch.setattr(sys, "argv", [module, "no_such_thing"])
        with pytest.raises((Exception, SystemExit)) as refusal:
            runpy.run_module(module, run_name="__main__")
        assert "no_such_thing" in f"{refusal.value} {capsys.readouterr()}", module


def test_options_for_generating_give_the_same_replies(release, model):
    lm = helpers.load(model, device="cpu")
    for case in read_json(release / "options.json")["generating"]:
        assert options.replies(lm, case["options"]) == case["replies"], case["options"]


def test_options_for_loading_are_accepted(release, model, tmp_path, monkeypatch):
    from peft import LoraConfig, get_peft_model

    monkeypatch.setattr(
        "transformers.logging.set_verbosity_error", lambda: None
    )  # demo.load would silence later tests.
    base = helpers.load(model, device="cpu").as_transformers()
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    for path, keywords in read_json(release / "options.json")["loading"].items():
        names.resolve(path)(str(model), **keywords | {"adapter": str(tmp_path / "adapter")})


def test_every_command_takes_its_old_arguments_and_flags(release):
    today = commands.describe_commands()
    for command, parameters in read_json(release / "commands.json").items():
        assert command in today
        assert commands.breaks(parameters, today[command]) == [], command


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("(a, b=1, *, c=2, **options)", True),
        ("(a=0, b=1, c=2, d=3, *, e=4)", True),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(x, b=1, *, c=2)", False),
        ("(a, b=1, **options)", False),
        ("(a, b=5, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
    ],
)
def test_what_counts_as_a_compatible_signature(new, compatible):
    assert (signatures.breaks("(a, b=1, *, c=2, **options)", new) == []) == compatible
