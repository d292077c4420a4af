"""Lesson 03's right answers."""

from collections.abc import Callable
from typing import Any

from helpers.text.control import encode_as_text, encode_with_controls
from helpers.text.messages import split_turns
from helpers.text.templates import automatic_prefix
from helpers.text.user_bot import render_user_bot

__all__ = ["encode_once", "encode_safely", "end_token_ids", "fit_turns", "render_headers", "render_user_bot"]

Messages = list[dict[str, str]]
BOS, START, END, EOT = "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"


def render_headers(messages: Messages, add_generation_prompt: bool) -> str:
    turns = "".join(f"{header(message['role'])}{message['content'].strip()}{EOT}" for message in messages)
    return BOS + turns + header("assistant") * add_generation_prompt


def header(role: str) -> str:
    return f"{START}{role}{END}\n\n"


def encode_once(tokenizer: Any, text: str) -> list[int]:
    ids, prefix = encode_with_controls(tokenizer, text), automatic_prefix(tokenizer)
    return ids if ids[: len(prefix)] == prefix else prefix + ids


def end_token_ids(tokenizer: Any, configured: int | list[int] | None, turn_end: str) -> set[int]:
    listed = configured if isinstance(configured, list) else [configured]
    return {tokenizer.eos_token_id, *listed, tokenizer.convert_tokens_to_ids(turn_end)} - {None}


def encode_safely(tokenizer: Any, messages: Messages) -> list[int]:
    return assemble(tokenizer, messages, lambda message: encode_as_text(tokenizer, body(message)))


def body(message: dict[str, str]) -> str:
    return "\n\n" + message["content"].strip()


def assemble(tokenizer: Any, messages: Messages, encode_body: Callable[[dict[str, str]], list[int]]) -> list[int]:
    ids = encode_with_controls(tokenizer, BOS)
    for message in messages:
        ids += encode_with_controls(tokenizer, f"{START}{message['role']}{END}") + encode_body(message)
        ids += encode_with_controls(tokenizer, EOT)
    return ids + encode_with_controls(tokenizer, header("assistant"))


def fit_turns(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    system, turns = split_turns(messages)
    for start in range(len(turns)):
        kept = [dict(message) for part in (system, *turns[start:]) for message in part]
        if count(kept) <= budget:
            return kept
    raise ValueError("The last message does not fit.")
