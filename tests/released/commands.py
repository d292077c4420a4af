"""The commands, with their arguments and flags."""

import typer.main

from helpers.cli import app
from tests.released.support import write_json


def record(release, scratch):
    write_json(release / "commands.json", describe_commands())


def describe_commands():
    """For each command, its parameters: an argument goes by its position, and a flag by each of its spellings."""
    described = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        described[name] = {f"argument {place}": _describe(argument) for place, argument in enumerate(arguments, 1)}
        for option in command.params:
            if option not in arguments:
                described[name] |= dict.fromkeys(option.opts + option.secondary_opts, _describe(option))
    return described


def _describe(parameter):
    default = parameter.default
    limits = getattr(parameter, "type", parameter)  # Older releases of typer keep min and max on the type.
    return {
        "required": parameter.required,
        "default": default if isinstance(default, int | float | None) else str(default),
        "takes_value": not getattr(parameter, "is_flag", False),
        "repeats": parameter.multiple or parameter.nargs == -1,
        "min": getattr(limits, "min", None),
        "max": getattr(limits, "max", None),
    }


def breaks(old, new):
    """Say how a command line that fits the parameters `old` could fail, or mean something else, under `new`."""
    problems = [f"{name} is gone" for name in old if name not in new]
    for name, now in new.items():
        then = old.get(name)
        if now["required"] and not (then and then["required"]):
            problems.append(f"{name} is now required")
        if then is None:
            continue
        kept = {
            "default": then["required"] or now["default"] == then["default"],
            "takes_value": now["takes_value"] == then["takes_value"],
            "repeats": now["repeats"] or not then["repeats"],
            "min": now["min"] is None or (then["min"] is not None and now["min"] <= then["min"]),
            "max": now["max"] is None or (then["max"] is not None and now["max"] >= then["max"]),
        }
        problems += [f"{name}: {field} was {then[field]}, and is {now[field]}" for field in kept if not kept[field]]
    return problems
