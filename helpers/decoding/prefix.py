"""How much of one sequence's cache another sequence can use."""

from collections.abc import Sequence


def reusable_prefix(cached: Sequence[int], prompt: Sequence[int]) -> int:
    """Count the leading tokens of `prompt` that need not be computed again.

    The prompt's last token is always computed: the cache holds keys and values, and the reply starts from logits.
    """
    limit = min(len(cached), len(prompt) - 1)
    if cached[:limit] == prompt[:limit]:  # The usual case, and far quicker than the loop.
        return max(limit, 0)
    return next((index for index in range(limit) if cached[index] != prompt[index]), limit)


def shareable_prefix(cached: Sequence[int], prompt: Sequence[int], block_size: int) -> int:
    """Count the leading tokens that two sequences can hold in the same blocks.

    Only full blocks are shared, since each sequence would write its own next token into a partly filled block.
    """
    return reusable_prefix(cached, prompt) // block_size * block_size
