"""Showing a report, as tables or as a plot."""

from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from helpers.bench import decoding


def show(report: dict[str, Any], console: Console | None = None) -> None:
    console = _print_heading(report, console)
    separator = ", " if console.width >= 160 else "\n"
    if "gpu" in report:
        title = f"The gpu section ran {report['gpu']['model']}. The aims are for Llama-3.1-8B's shape on an H100."
        table = Table("", "found", "aim", "verdict", title=title, title_justify="left")
        for aim in report["gpu"]["aims"]:
            table.add_row(*aim.values())
        console.print(table)
    for section, rows in report["sections"].items():
        table = Table("", "median", "range", "compared", title=section, title_justify="left")
        for quantity, group in groupby(rows, key=lambda row: row["quantity"]):
            table.add_section()
            table.add_row(quantity, style="bold")
            for row in group:
                low, high = min(row["samples"]), max(row["samples"])
                notes = [f"{ratio:.2f}x {peer}" for peer, ratio in row["ratios"].items()]
                notes += [f"{row['share_of_limit']:.0%} of the limit"] if "share_of_limit" in row else []
                notes += [f"KL {row['kl']:.2g}"] if "kl" in row else []
                notes += [f"on {row['ops']}"] if row["ops"] else []
                spread = f"{_number(low)} to {_number(high)}" if low < high else ""
                median = f"{_number(row['median'])} {row['unit']}"
                table.add_row(f"  {row['contender']}", median, spread, separator.join(notes))
        console.print(table)
    if "schemas" in report:
        for name, error in report["schemas"]["failed"].items():
            console.print(f"The request for {name} failed. {error:.300}")
        for name, found in report["schemas"]["not_valid"].items():
            console.print(f"The reply for {name} is not valid. {found['objection']:.300}")


def show_paired(report: dict[str, Any]) -> None:
    console = _print_heading(report)
    title = f"This checkout's speed, divided by that of {report['against']}"
    table = Table("", "ratio", "95% interval", "pairs", "verdict", title=title, title_justify="left")
    for (section, contender), rows in groupby(report["rows"], key=lambda row: (row["section"], row["contender"])):
        table.add_section()
        table.add_row(f"{section}: {contender}", style="bold")
        for row in rows:
            interval = "{:.2f} to {:.2f}".format(*row["interval"]) if row["interval"] else "too few pairs"
            verdict = row["verdict"] if row["same_tokens"] else f"{row['verdict']}; other tokens"
            table.add_row(f"  {row['quantity']}", f"{row['ratio']:.2f}", interval, str(len(row["seconds"])), verdict)
    console.print(table)
    for contender, reason in report["left_out"].items():
        console.print(f"{contender} was left out. {reason}")


def _print_heading(report: dict[str, Any], console: Console | None = None) -> Console:
    console = console or Console(markup=False, highlight=False)
    machine = [f"{key} {value}" for key, value in report["machine"].items()]
    console.print(", ".join([report["model"], *machine]))
    return console


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def plot(report: dict[str, Any], path: Path) -> None:
    """Draw each contender's decode speed inside its limit, which is the bandwidth over the bytes of its weights."""
    from matplotlib.figure import Figure as Canvas

    rows = [row for row in report["sections"]["decode"] if row["quantity"] == decoding.DECODE]
    names, medians = [row["contender"] for row in rows], [row["median"] for row in rows]
    limits = [row["median"] / row["share_of_limit"] for row in rows]
    spread = [
        [row["median"] - min(row["samples"]) for row in rows],
        [max(row["samples"]) - row["median"] for row in rows],
    ]
    canvas = Canvas(figsize=(7.5, 1.4 + 0.35 * len(rows)), layout="constrained")
    ax = canvas.subplots()
    ax.barh(names, medians, xerr=spread, label="measured: median and range")
    ax.barh(names, limits, fill=False, linestyle="--", edgecolor="grey", label="bandwidth / bytes of weights")
    ax.set(xlabel="decode speed at batch 1 (tokens a second)", title=report["model"])
    ax.invert_yaxis()
    ax.legend(frameon=False, loc="upper right")
    canvas.savefig(path, dpi=130)
