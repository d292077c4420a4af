"""Lesson 03's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

from collections.abc import Callable
from typing import Any

from helpers.course.checking import Mistakes
from helpers.course.checks.chat_templates.reference import (
    BOS,
    EOT,
    Messages,
    assemble,
    body,
    end_token_ids,
    fit_turns,
    header,
    render_headers,
    render_user_bot,
)
from helpers.text.control import encode_as_text, encode_with_controls
from helpers.text.user_bot import BOT, USER

# render_headers

for_render_headers = Mistakes()


@for_render_headers("no generation prompt")
def _no_generation_prompt(messages: Messages, add_generation_prompt: bool) -> str:
    """The text stops before the assistant's header, so the model has to guess who speaks next. Replies would open with
    the word "assistant", or go on as the user."""
    return render_headers(messages, False)


@for_render_headers("generation prompt closed")
def _prompt_closed(messages: Messages, add_generation_prompt: bool) -> str:
    """The assistant's header at the end is followed by <|eot_id|>. The model would read an empty reply that is over,
    and start the next message. Leave the last message open for the model to write."""
    return render_headers(messages, add_generation_prompt) + EOT * add_generation_prompt


@for_render_headers("no BOS")
def _no_bos(messages: Messages, add_generation_prompt: bool) -> str:
    """The text must open with <|begin_of_text|>. Every text in Llama's training started with that token, and Llama's
    replies are worse without it."""
    return render_headers(messages, add_generation_prompt).removeprefix(BOS)


@for_render_headers("content not stripped")
def _unstripped(messages: Messages, add_generation_prompt: bool) -> str:
    """You keep the whitespace around a message's content, but Llama's template strips it. A stray newline from a text
    box would give tokens that the model never saw in that place."""
    turns = "".join(f"{header(message['role'])}{message['content']}{EOT}" for message in messages)
    return BOS + turns + header("assistant") * add_generation_prompt


# encode_once

for_encode_once = Mistakes()


@for_encode_once("two BOS")
def _two_bos(tokenizer: Any, text: str) -> list[int]:
    """A text that starts with a BOS gets a second one from the tokenizer. There is no error: the model just gets a
    start that it never saw in training."""
    return tokenizer.encode(text)


@for_encode_once("BOS never added")
def _never_added(tokenizer: Any, text: str) -> list[int]:
    """You never let the tokenizer add a BOS. That is right for a rendered chat. But a raw prompt has no BOS of its
    own, and Llama needs one."""
    return encode_with_controls(tokenizer, text)


@for_encode_once("BOS forced on every model")
def _forced(tokenizer: Any, text: str) -> list[int]:
    """You add a BOS whenever the tokenizer has one. GPT-2 and SmolLM2 both have a BOS, but their tokenizers don't put
    it before a text. Let the tokenizer decide."""
    ids = encode_with_controls(tokenizer, text)
    return ids if tokenizer.bos_token_id in (None, ids[0]) else [tokenizer.bos_token_id, *ids]


@for_encode_once("first token dropped blindly")
def _dropped_blindly(tokenizer: Any, text: str) -> list[int]:
    """You remove one BOS whenever the text starts with a BOS. If the tokenizer adds none, you have removed the only
    one. SmolLM2's BOS is <|im_start|>, so its first message would lose its opening token."""
    return tokenizer.encode(text)[text.startswith(tokenizer.bos_token or BOS) :]


# end_token_ids

for_end_token_ids = Mistakes()


@for_end_token_ids("template's token left out")
def _no_turn_end(tokenizer: Any, configured: Any, turn_end: str) -> set[int]:
    """Your set lacks the id of `turn_end`, the token that closes a message. Llama 3 was first released with this bug:
    it finished its answer, wrote "assistant", and answered again until it reached the limit."""
    return end_token_ids(tokenizer, configured, tokenizer.eos_token)


@for_end_token_ids("configured ids replace the tokenizer's")
def _replaced(tokenizer: Any, configured: Any, turn_end: str) -> set[int]:
    """When there are configured ids, the tokenizer's end token is missing. Either source can be incomplete, and a reply
    that ends with a missed token runs on to the limit."""
    everything = end_token_ids(tokenizer, configured, turn_end)
    kept = {tokenizer.convert_tokens_to_ids(turn_end)} if configured is not None else everything
    return (everything - {tokenizer.eos_token_id}) | kept


@for_end_token_ids("BOS taken for the end token")
def _first_of_encode(tokenizer: Any, configured: Any, turn_end: str) -> set[int]:
    """Your set has the BOS in place of the id of `turn_end`, so replies would run past the end of their turn.
    `tokenizer.encode` puts a BOS first. `convert_tokens_to_ids` gives a token's own id."""
    return end_token_ids(tokenizer, configured, tokenizer.decode(tokenizer.encode(turn_end)[0]))


@for_end_token_ids("None among the ids")
def _none_kept(tokenizer: Any, configured: Any, turn_end: str) -> set[Any]:
    """When `configured` is `None`, your set holds `None`. But `None` means that there is no id to add. Code that makes
    a tensor from your set would crash."""
    return end_token_ids(tokenizer, configured, turn_end) | ({configured} if configured is None else set())


# encode_safely

for_encode_safely = Mistakes()


@for_encode_safely("control tokens let through")
def _let_through(tokenizer: Any, messages: Messages) -> list[int]:
    """A control token that is typed in a message's content becomes the real control token. A user could close their own
    message, and then write a system message. Encode content with `split_special_tokens=True`."""
    return encode_with_controls(tokenizer, render_headers(messages, True))


@for_encode_safely("only the user distrusted")
def _user_only(tokenizer: Any, messages: Messages) -> list[int]:
    """Only the user's content is encoded as plain text. A model can be asked to spell out a control token, and a system
    message can quote a web page, so every role needs the same care."""
    ways = {"user": encode_as_text}
    return assemble(tokenizer, messages, lambda m: ways.get(m["role"], encode_with_controls)(tokenizer, body(m)))


@for_encode_safely("newlines encoded apart")
def _apart(tokenizer: Any, messages: Messages) -> list[int]:
    """The text is right, but you encode the two newlines and the content separately. That can give different tokens
    from those that the model was trained on. Encode all the text between two control tokens in one call."""
    blank = encode_as_text(tokenizer, "\n\n")
    return assemble(tokenizer, messages, lambda m: blank + encode_as_text(tokenizer, m["content"].strip()))


@for_encode_safely("no blank line before the content")
def _blank_line_lost(tokenizer: Any, messages: Messages) -> list[int]:
    """The two newlines after each message's header are missing, and the model never saw a header without them. If your
    code does add them, check that `strip` doesn't remove them again."""
    return assemble(tokenizer, messages, lambda m: encode_as_text(tokenizer, m["content"].strip()))


# fit_turns

for_fit_turns = Mistakes()


@for_fit_turns("system message dropped")
def _system_dropped(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    """You drop the system message first, because it is the oldest message. In a long chat, the model would lose its
    instructions."""
    if count(messages) <= budget:
        return messages
    return fit_turns([message for message in messages if message["role"] != "system"], budget, count)


@for_fit_turns("half a turn dropped")
def _half_a_turn(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    """Messages are dropped one at a time, which can leave a reply without its question. Many templates, such as
    Mistral's, raise an error unless the user speaks first."""
    system = [message for message in messages if message["role"] == "system"]
    for start in range(len(system), len(messages)):
        if count(system + messages[start:]) <= budget:
            return system + messages[start:]
    raise ValueError


@for_fit_turns("first message taken for the system's")
def _system_assumed(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    """You always keep the first message, but a chat need not start with a system message. In such a chat, the oldest
    question would stay for ever, and every cut would fall in the middle of a turn. Look at the first message's role."""
    kept = list(messages)
    while count(kept) > budget:
        if len(kept) <= 3:
            raise ValueError
        del kept[1:3]
    return kept


@for_fit_turns("system message not counted")
def _system_free(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    """You leave the system message out when you count the tokens. With long instructions, the prompt would not fit in
    the context. Call `count` on the same list that you return."""
    return fit_turns(messages, budget, lambda kept: count([m for m in kept if m["role"] != "system"]))


# render_user_bot

for_render_user_bot = Mistakes()


@for_render_user_bot("trailing space")
def _trailing_space(messages: Messages) -> str:
    """Your prompt ends in a space. A word's token includes the space before the word, so the model seldom saw a space
    by itself before an answer. Its reply would start oddly."""
    return render_user_bot(messages) + " "


@for_render_user_bot("forged turn let through")
def _forged(messages: Messages) -> str:
    """When a line inside a message starts with a speaker's label, you copy that line unchanged. The model reads it as a
    new message, so a user can forge a message from the bot."""
    return render_user_bot(messages).replace(f"\n {USER}", f"\n{USER}").replace(f"\n {BOT}", f"\n{BOT}")


@for_render_user_bot("content stripped")
def _stripped(messages: Messages) -> str:
    """Llama's format strips content, and this format copies content as it is. Pasted code would lose the indent of its
    first line."""
    return render_user_bot([{**message, "content": message["content"].strip()} for message in messages])
