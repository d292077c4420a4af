"""The names that a release told people to use, each with its signature."""

import ast
import inspect
import os
import pkgutil
import re
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from typing import get_origin
from unittest import mock

import helpers
from helpers.course import checker
from helpers.course.parts import gather_parts
from tests.released.answers import lesson_names, read_cells
from tests.released.signatures import signature_of
from tests.released.support import checkout, write_json
from tests.released.tiny import save_tiny

VALUE = "value"  # Stands for the signature of what is not called: a module, a constant, a field or a property.


def record(release, scratch):
    pages = [path.read_text(encoding="utf-8") for path in [checkout() / "README.md", *checkout().glob("docs/*.md")]]
    programs = [python_blocks(page) for page in pages]
    programs += [code_of(folder, lesson) for folder in ("notebooks", "solutions") for lesson in lesson_names()]
    paths = {f"helpers.{name}" for name in helpers.__all__} | set(for_authors_of_exercises())
    paths |= {path for program in programs for path in paths_used(program)}

    imported = {}
    for path in sorted(paths):
        found = resolve(path)
        imported[path] = describe(found)
        if inspect.isclass(found):
            imported |= {f"{path}.{name}": describe_member(found, name) for name in public_members(found)}
    objects = returned_objects(scratch)
    members = {
        owner: public_members(type(value)) + [name for name in vars(value) if not name.startswith("_")]
        for owner, value in objects.items()
    }
    # Of these two, only what the notebooks and the docs use is promised.
    text = "\n".join([*pages, *(source for program in programs for source in program)])
    members["check"] = ["__call__", *re.findall(r"\bcheck\.(\w+)\(", text)]
    members["fast_backend"] = re.findall(r"\blm\.backend\.(\w+)", text)
    returned = {
        f"{owner}.{name}": describe_member(objects[owner], name) for owner in objects for name in members[owner]
    }
    runnable = {module for page in pages for module in re.findall(r"-m (helpers[\w.]*)", page)}
    write_json(release / "names.json", {"imported": imported, "returned": returned, "runnable": sorted(runnable)})


def returned_objects(scratch):
    """One of each type that is handed back. They are reached as a user reaches them, so their classes may move."""
    model = save_tiny(scratch / "tiny")
    lm = helpers.load(model, device="cpu")
    with mock.patch.dict(os.environ, DECODELAB_NATIVE="0"):
        fast = helpers.load(model, device="cpu", fast=True)
    report = helpers.diagnose(lm, text="Hello there")
    return {
        "lm": lm,
        "fast_backend": fast.backend,
        "chat": lm.chat(),
        "completion": lm.generate(["Hello"], max_new_tokens=1)[0],
        "report": report,
        "finding": report.findings[0],
        "check": checker("01_generation_loop"),
        "parts": gather_parts(model),  # A folder with no lessons, so the references stand in.
    }


def for_authors_of_exercises():
    """What docs/writing-exercises.md has an instructor use, in a module that has imported it already."""
    yield from (f"helpers.course.checking.{name}" for name in import_module("helpers.course.checking").__all__)
    yield from (f"helpers.course.checks.{lesson.partition('_')[2]}.EXERCISES" for lesson in lesson_names())
    props = import_module("helpers.course.checks.props")
    for name, value in vars(props).items():
        if callable(value) and value.__module__ == props.__name__ and not name.startswith("_"):
            yield f"{props.__name__}.{name}"


def python_blocks(markdown):
    return re.findall(r"^```python\n(.*?)^```", markdown, re.MULTILINE | re.DOTALL)


def code_of(folder, lesson):
    code = []
    for cell in read_cells(folder, lesson):
        source = "".join(cell["source"])
        code += [source] if cell["cell_type"] == "code" else python_blocks(source)
    return code


def paths_used(program):
    """What these pieces of code import from helpers, and the attributes that they use on its modules."""
    nodes = [node for source in program for node in ast.walk(ast.parse(source))]
    imported = {"helpers": "helpers"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "helpers":
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            own = [alias for alias in node.names if alias.name.partition(".")[0] == "helpers"]
            imported |= {alias.asname or alias.name: alias.name for alias in own}
    yield from imported.values()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            path = imported.get(ast.unparse(node.value))
            if path and inspect.ismodule(resolve(path)):
                yield f"{path}.{node.attr}"


def resolve(path):
    """As `from MODULE import NAME` does."""
    module, _, name = path.rpartition(".")
    with suppress(AttributeError, ValueError):
        return getattr(import_module(module), name)
    return pkgutil.resolve_name(path)


def describe(value):
    if inspect.isclass(value) and issubclass(value, Exception) and not inspect.isfunction(value.__init__):
        return "(*args)"  # Built-in exceptions have no signature.
    is_type_alias = get_origin(value) is not None
    return signature_of(value) if callable(value) and not is_type_alias else VALUE


def describe_member(owner, name):
    """Of a class or an instance. Raises AttributeError if there is no such member."""
    cls = owner if inspect.isclass(owner) else type(owner)
    if owner is cls and name in instance_attributes(cls):
        return VALUE
    member = getattr(owner, name)
    return (
        VALUE if isinstance(member, property | cached_property) or not inspect.isroutine(member) else describe(member)
    )


def public_members(cls):
    names = instance_attributes(cls).union(*map(vars, own_classes(cls)))
    return sorted(name for name in names if name == "__call__" or not name.startswith("_"))


def instance_attributes(cls):
    """The fields that a class declares, and the attributes that its methods set."""
    names = set()
    for own in own_classes(cls):
        names |= inspect.get_annotations(own).keys()
        for node in ast.walk(ast.parse(inspect.getsource(own))):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                names.add(node.attr)
    return names


def own_classes(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("helpers.")]
