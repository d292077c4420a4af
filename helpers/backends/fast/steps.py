"""Dividing the chunks of one `forward` among steps. There are no tensors here."""

from collections.abc import Iterable, Iterator

from helpers.backends.fast.batch import MAX_STEP_TOKENS, Chunk

MAX_GRID_CELLS = 8 * MAX_STEP_TOKENS
MAX_SHORT_CHUNK = 64
"""On a GPU, a chunk of up to this many tokens runs as a decoded token does, and a longer chunk as prefill."""


def count_short(chunks: Iterable[Chunk], max_length: int) -> int:
    """Count the leading chunks that have at most `max_length` tokens each, and that fit into one step."""
    count = num_tokens = 0
    for chunk in chunks:
        num_tokens += len(chunk.tokens)
        if len(chunk.tokens) > max_length or num_tokens > MAX_STEP_TOKENS:
            break
        count += 1
    return count


def split_into_steps(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Group chunks, in order, into steps of bounded size."""
    step: list[Chunk] = []
    num_tokens = width = 0
    for chunk in chunks:
        for piece in _cut(chunk):
            size = len(piece.tokens)
            grid_cells = (len(step) + 1) * max(width, size)
            if num_tokens + size > MAX_STEP_TOKENS or grid_cells > MAX_GRID_CELLS:
                yield step
                step, num_tokens, width = [], 0, 0
            step.append(piece)
            num_tokens += size
            width = max(width, size)
    if step:
        yield step


def _cut(chunk: Chunk) -> Iterator[Chunk]:
    """Cut a chunk that is too long for one step."""
    for offset in range(0, len(chunk.tokens), MAX_STEP_TOKENS):
        tokens = chunk.tokens[offset : offset + MAX_STEP_TOKENS]
        num_later = len(chunk.tokens) - offset - len(tokens)
        num_logits = min(max(chunk.num_logits - num_later, 0), len(tokens))
        yield Chunk(tokens, chunk.start + offset, chunk.table, num_logits, chunk.is_long)
