"""Faults outside the weights: in the vocabulary, the pad token, the terminators and the chat template."""

from collections.abc import Iterator
from typing import Any

from helpers.doctor.report import Finding
from helpers.errors import UsageError
from helpers.loading.limits import configured_end_ids
from helpers.text.control import encode_with_controls
from helpers.text.rendering import PROBE
from helpers.text.templates import Template, automatic_prefix


def examine_tokens(model: Any, tokenizer: Any) -> Iterator[Finding]:
    vocab_size = len(model.get_input_embeddings().weight)
    if len(tokenizer) > vocab_size:
        cure = "use the model's own tokenizer, or call resize_token_embeddings and train the new rows"
        yield Finding(
            "fault", "vocabulary", f"The tokenizer has {len(tokenizer)} tokens, the model {vocab_size}; {cure}."
        )
    yield _pad(model, tokenizer, vocab_size)
    yield _terminators(model, tokenizer, vocab_size)
    yield _template(tokenizer)


def _pad(model: Any, tokenizer: Any, vocab_size: int) -> Finding:
    pad = tokenizer.pad_token_id
    for token_id in (pad, getattr(model.generation_config, "pad_token_id", None)):
        if token_id is not None and not 0 <= token_id < vocab_size:
            cure = "pad with a token that the model has"
            message = f"The pad id {token_id} is outside the embedding's {vocab_size} rows; {cure}."
            return Finding("fault", "pad", message)
    if pad is None:
        message = "There is no pad token. helpers needs none; for transformers, set pad_token = eos_token and pad left."
        return Finding("note", "pad", message)
    if pad == tokenizer.eos_token_id:
        message = f"{tokenizer.pad_token} also ends a reply; build masks from lengths, never from `ids != pad`."
        return Finding("note", "pad", message)
    return Finding("ok", "pad", tokenizer.pad_token)


def _terminators(model: Any, tokenizer: Any, vocab_size: int) -> Finding:
    """This library stops at the end tokens of the configs and the template. transformers reads only the config's."""
    configured = configured_end_ids(model.generation_config)
    needed = Template(tokenizer).end_ids

    def describe(ids: frozenset[int]) -> str:
        return ", ".join(f"{tokenizer.convert_ids_to_tokens(token_id)} ({token_id})" for token_id in sorted(ids))

    if outside := sorted(token_id for token_id in configured | needed if not 0 <= token_id < vocab_size):
        message = f"The model has {vocab_size} tokens and can never write {outside[0]}; correct eos_token_id."
    elif not configured | needed:
        message = "Nothing ends a reply; set eos_token_id in generation_config.json."
    elif missed := needed - configured:
        message = (
            f"Replies end with {describe(missed)}, where transformers' generate() won't stop; "
            f"set eos_token_id to {sorted(configured | needed)} in generation_config.json."
        )
    else:
        return Finding("ok", "terminators", describe(configured))
    return Finding("fault", "terminators", message)


def _template(tokenizer: Any) -> Finding:
    if not tokenizer.chat_template:
        return Finding("note", "template", "There is none; to chat, pass template='user-bot' or Jinja source.")
    template, question = Template(tokenizer), [{"role": "user", "content": PROBE}]
    cure = "correct tokenizer.chat_template, or pass template="
    try:
        text = template.render(question)
    except UsageError as error:
        return Finding("fault", "template", f"Given one user message, {error}")
    ids, bos = encode_with_controls(tokenizer, text), tokenizer.bos_token_id
    adds_bos = bos in automatic_prefix(tokenizer)
    if PROBE not in text:
        return Finding("fault", "template", f"It drops the user's message; {cure}.")
    if ids[:2] == [bos, bos]:
        return Finding("fault", "template", f"It writes {tokenizer.bos_token} twice; {cure}.")
    if text == template.render(question, add_generation_prompt=False) and _has_assistant_header(template, text):
        message = f"It ignores add_generation_prompt, so the model isn't told that it speaks next; {cure}."
        return Finding("fault", "template", message)
    if adds_bos and ids[0] == bos:
        message = "It and the tokenizer each add a BOS. helpers keeps one; elsewhere pass add_special_tokens=False."
        return Finding("note", "template", message)
    if adds_bos:
        message = f"It leaves out the {tokenizer.bos_token} that starts plain text; check that the model expects that."
        return Finding("note", "template", message)
    return Finding("ok", "template", "renders a conversation")


def _has_assistant_header(template: Template, question_text: str) -> bool:
    """Whether text stands between a question and its reply. In Llama 2's format, the reply follows directly."""
    exchange = [{"role": "user", "content": PROBE}, {"role": "assistant", "content": "REPLY"}]
    try:
        before_reply = template.render(exchange, add_generation_prompt=False).partition("REPLY")[0]
    except UsageError:
        return False
    return before_reply.startswith(question_text) and bool(before_reply.removeprefix(question_text).strip())
