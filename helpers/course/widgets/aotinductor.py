"""Lesson 10's pictures."""

from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from helpers.course.widgets.page import Markup, chip, join, legend, paragraph, table


def guesses(tokenizer: Any, ids: Sequence[int], best: Sequence[int], shown: int = 14) -> Markup:
    """The end of a prompt, with each position's best guess beside the token that it had just read."""
    read = [chip(tokenizer.decode(token)) for token in ids[-shown:]]
    said = [chip(tokenizer.decode(token), "faint") for token in best[-shown:-1]]
    rows = zip(read, [*said, chip(tokenizer.decode(best[-1]), "strong")], strict=True)
    key = legend(faint="a guess at the prompt's next token", strong="the reply's first token")
    return join(table(rows, ["token of the prompt", "best guess at the next token"]), key)


def signature(program: ExportedProgram, shown: int = 4) -> Markup:
    """An exported program's first inputs, with the range of each dynamic size."""
    ranges = {str(symbol): f"{span.lower} to {span.upper}" for symbol, span in program.range_constraints.items()}
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]

    def size(length: object) -> Markup:
        return chip(ranges[str(length)].replace(" to ", "…"), "strong") if str(length) in ranges else chip(length)

    rows = [(name, values[name].dtype, join(*map(size, values[name].shape))) for name in names[:shown]]
    operations = sum(node.op == "call_function" for node in program.graph.nodes)
    return join(
        table(rows, ["input", "dtype", "shape"]),
        legend(plain="frozen", strong="dynamic"),
        paragraph(f"In all: {len(names)} inputs, {len(specs) - len(names)} stored tensors, {operations:,} operations."),
    )
