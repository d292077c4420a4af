"""Lesson 03's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import re
from collections.abc import Callable
from typing import Any

from helpers.course.checking import Mistakes
from helpers.course.checks.chat_templates.props import always_kept
from helpers.course.checks.chat_templates.reference import (
    BOS,
    END,
    EOT,
    Messages,
    assemble,
    body,
    encode_safely,
    end_token_ids,
    fit_turns,
    header,
    render_headers,
    render_user_bot,
)
from helpers.text.control import encode_as_text, encode_with_controls
from helpers.text.templates import BOT, USER

# render_headers

for_render_headers = Mistakes()


@for_render_headers("no generation prompt")
def _no_generation_prompt(messages: Messages, add_generation_prompt: bool) -> str:
    """The text stops before the assistant's header, so the model has to guess who speaks next. Replies would open
    with the word "assistant", or go on as the user."""
    return render_headers(messages, False)


@for_render_headers("generation prompt always added")
def _always_prompting(messages: Messages, add_generation_prompt: bool) -> str:
    """You open an assistant's message even when not asked to. Training text is rendered without it, and would end in
    an empty reply."""
    return render_headers(messages, True)


@for_render_headers("no blank line after the header")
def _no_blank_line(messages: Messages, add_generation_prompt: bool) -> str:
    """Two newlines follow every header, the last one too. The model never saw a header without them, and would spend
    its first token on them."""
    return render_headers(messages, add_generation_prompt).replace(END + "\n\n", END)


@for_render_headers("no BOS")
def _no_bos(messages: Messages, add_generation_prompt: bool) -> str:
    """The text must open with <|begin_of_text|>. All that Llama was trained on did, and it does worse without."""
    return render_headers(messages, add_generation_prompt).removeprefix(BOS)


@for_render_headers("content not stripped")
def _unstripped(messages: Messages, add_generation_prompt: bool) -> str:
    """Llama's template strips the space around each message. A stray newline from a text box would otherwise give
    tokens that it never saw there."""
    turns = "".join(f"{header(message['role'])}{message['content']}{EOT}" for message in messages)
    return BOS + turns + header("assistant") * add_generation_prompt


@for_render_headers("role in capitals")
def _capitals(messages: Messages, add_generation_prompt: bool) -> str:
    """ROLE stands for the message's role, as it is written. "USER" is another token than "user", and the model never
    saw it in a header."""
    return render_headers([{**m, "role": m["role"].upper()} for m in messages], add_generation_prompt)


@for_render_headers("generation prompt after every message")
def _prompt_in_loop(messages: Messages, add_generation_prompt: bool) -> str:
    """The generation prompt belongs after the loop. Inside it, it opens a reply after every message, and the model
    would see a history full of answers that never came."""
    return BOS + "".join(render_headers([message], add_generation_prompt).removeprefix(BOS) for message in messages)


# encode_once

for_encode_once = Mistakes()


@for_encode_once("two BOS")
def _two_bos(tokenizer: Any, text: str) -> list[int]:
    """The template wrote a BOS, and the tokenizer added another. No error will ever tell you: the model just gets a
    start that it never saw in training."""
    return tokenizer.encode(text)


@for_encode_once("BOS never added")
def _never_added(tokenizer: Any, text: str) -> list[int]:
    """That is right for a rendered template. But plain text has no BOS of its own, and now Llama gets none."""
    return encode_with_controls(tokenizer, text)


@for_encode_once("BOS forced on every model")
def _forced(tokenizer: Any, text: str) -> list[int]:
    """Naming a BOS is not the same as adding one. GPT-2 and SmolLM2 both name one, and their tokenizers don't put it
    before a text. Let the tokenizer decide."""
    ids = encode_with_controls(tokenizer, text)
    return ids if tokenizer.bos_token_id in (None, ids[0]) else [tokenizer.bos_token_id, *ids]


@for_encode_once("first token dropped blindly")
def _dropped_blindly(tokenizer: Any, text: str) -> list[int]:
    """Whenever the text starts with a BOS, you take one off the text or the ids. If the tokenizer adds none, that was
    the only one. SmolLM2's is <|im_start|>, so its first message would lose its opening."""
    return tokenizer.encode(text)[text.startswith(tokenizer.bos_token or BOS) :]


@for_encode_once("BOS looked for anywhere")
def _bos_anywhere(tokenizer: Any, text: str) -> list[int]:
    """Only a BOS at the very start counts. A prompt that quotes one further on would now open without any.
    Use `startswith`, and not `in`."""
    return tokenizer.encode(text, add_special_tokens=(tokenizer.bos_token or BOS) not in text)


@for_encode_once("test the wrong way round")
def _flag_inverted(tokenizer: Any, text: str) -> list[int]:
    """You let the tokenizer add a BOS just when the text has one already. A chat gets two, and a plain prompt none."""
    return tokenizer.encode(text, add_special_tokens=text.startswith(tokenizer.bos_token or BOS))


# end_token_ids

for_end_token_ids = Mistakes()


@for_end_token_ids("template's token left out")
def _no_turn_end(tokenizer: Any, configured: Any, turn_end: str) -> set[int]:
    """You left out the token that ends a turn. This is how Llama 3 was first released: it finished its answer, wrote
    "assistant", and answered again until the limit."""
    return end_token_ids(tokenizer, configured, tokenizer.eos_token)


@for_end_token_ids("configured ids replace the tokenizer's")
def _replaced(tokenizer: Any, configured: Any, turn_end: str) -> set[int]:
    """You use the configured ids in place of the tokenizer's, and not as well. Either source can be the incomplete
    one, and a missed end token means a reply that doesn't end."""
    everything = end_token_ids(tokenizer, configured, turn_end)
    kept = {tokenizer.convert_tokens_to_ids(turn_end)} if configured is not None else everything
    return (everything - {tokenizer.eos_token_id}) | kept


@for_end_token_ids("BOS taken for the end token")
def _first_of_encode(tokenizer: Any, configured: Any, turn_end: str) -> set[int]:
    """`tokenizer.encode(turn_end)[0]` is the BOS that the tokenizer added. Use `convert_tokens_to_ids`."""
    return end_token_ids(tokenizer, configured, tokenizer.decode(tokenizer.encode(turn_end)[0]))


@for_end_token_ids("list not unpacked")
def _list_as_member(tokenizer: Any, configured: Any, turn_end: str) -> set[int]:
    """The configured value can be a list, as Llama 3.1's is. Add its members, and not the list."""
    return {tokenizer.eos_token_id, configured, tokenizer.convert_tokens_to_ids(turn_end)} - {None}


@for_end_token_ids("id 0 taken for missing")
def _zero_is_false(tokenizer: Any, configured: Any, turn_end: str) -> set[int]:
    """0 is a valid id, and SmolLM2's base model ends on it. Test with `is None`."""
    return end_token_ids(tokenizer, configured or None, turn_end)


@for_end_token_ids("None among the ids")
def _none_kept(tokenizer: Any, configured: Any, turn_end: str) -> set[Any]:
    """A configured value of `None` means that there is no id to add. With it in the set, making a tensor of the end
    ids would crash."""
    return end_token_ids(tokenizer, configured, turn_end) | ({configured} if configured is None else set())


@for_end_token_ids("text for an id")
def _text_kept(tokenizer: Any, configured: Any, turn_end: str) -> set[Any]:
    """`tokenizer.eos_token` is the token's text, which no generated id will ever equal. Use `eos_token_id`."""
    others = end_token_ids(tokenizer, configured, turn_end) - {tokenizer.eos_token_id}
    return others | {tokenizer.eos_token, tokenizer.convert_tokens_to_ids(turn_end)}


# encode_safely

for_encode_safely = Mistakes()


@for_encode_safely("control tokens let through")
def _let_through(tokenizer: Any, messages: Messages) -> list[int]:
    """A control token spelt out in a message became the real thing. A user could close their own message and write
    the system's or the assistant's. Encode content with `split_special_tokens=True`."""
    return encode_with_controls(tokenizer, render_headers(messages, True))


@for_encode_safely("control tokens deleted")
def _deleted(tokenizer: Any, messages: Messages) -> list[int]:
    """You removed the control tokens from the message. Someone who asks what <|eot_id|> means loses their question,
    and deleting one can join the halves of another."""

    def censor(message: dict[str, str]) -> list[int]:
        ids = encode_with_controls(tokenizer, body(message))
        return encode_with_controls(tokenizer, tokenizer.decode(ids, skip_special_tokens=True))

    return assemble(tokenizer, messages, censor)


@for_encode_safely("the template's tokens spelt out too")
def _all_spelt_out(tokenizer: Any, messages: Messages) -> list[int]:
    """You encoded the whole rendered text as plain text, so the model gets no control token at all, and sees no
    conversation. Only content is plain text."""
    return encode_as_text(tokenizer, render_headers(messages, True))


@for_encode_safely("only the user distrusted")
def _user_only(tokenizer: Any, messages: Messages) -> list[int]:
    """You protect the user's messages alone. A model can be asked to spell out a control token, and a system message
    can quote a web page. All content is text."""
    ways = {"user": encode_as_text}
    return assemble(tokenizer, messages, lambda m: ways.get(m["role"], encode_with_controls)(tokenizer, body(m)))


@for_encode_safely("newlines encoded apart")
def _apart(tokenizer: Any, messages: Messages) -> list[int]:
    """The text is right and the tokens are not. You encoded the blank line apart from the content, and text can
    tokenize differently once joined. Encode each stretch between control tokens in one call."""
    blank = encode_as_text(tokenizer, "\n\n")
    return assemble(tokenizer, messages, lambda m: blank + encode_as_text(tokenizer, m["content"].strip()))


@for_encode_safely("content not stripped")
def _spaces_kept(tokenizer: Any, messages: Messages) -> list[int]:
    """Strip each message's content, as in exercise 1. A stray space or newline gives other tokens than the template's
    own, which are the ones that the model was trained on."""
    return assemble(tokenizer, messages, lambda m: encode_as_text(tokenizer, "\n\n" + m["content"]))


@for_encode_safely("no blank line before the content")
def _blank_line_lost(tokenizer: Any, messages: Messages) -> list[int]:
    """The two newlines after each message's header are missing, and the model never saw a header without them.
    If you did add them, `strip` took them off again: strip first."""
    return assemble(tokenizer, messages, lambda m: encode_as_text(tokenizer, m["content"].strip()))


@for_encode_safely("generation prompt cut short")
def _prompt_cut_short(tokenizer: Any, messages: Messages) -> list[int]:
    """The assistant's header at the end needs its two newlines too. The model would write them itself, and every
    reply would open with a blank line."""
    return encode_safely(tokenizer, messages)[: -len(encode_as_text(tokenizer, "\n\n"))]


# fit_turns

for_fit_turns = Mistakes()


@for_fit_turns("system message dropped")
def _system_dropped(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    """The system message is the oldest, and you dropped it first. Once a chat got long, the model would forget its
    instructions."""
    if count(messages) <= budget:
        return messages
    return fit_turns([message for message in messages if message["role"] != "system"], budget, count)


@for_fit_turns("half a turn dropped")
def _half_a_turn(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    """You dropped single messages, and left an answer without its question. Many templates, Mistral's for one, raise
    an error unless the user speaks first."""
    system = [message for message in messages if message["role"] == "system"]
    for start in range(len(system), len(messages)):
        if count(system + messages[start:]) <= budget:
            return system + messages[start:]
    raise ValueError


@for_fit_turns("an exact fit refused")
def _exact_fit(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    """A conversation of exactly `budget` tokens fits. You dropped a turn that the model could have seen."""
    return fit_turns(messages, budget - 1, count)


@for_fit_turns("too long, and no error")
def _silent(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    """Even the last message doesn't fit, and you returned it all the same. The model would fail later and less
    clearly, or not fail and talk nonsense. Raise ValueError."""
    return fit_turns(messages, max(budget, count(always_kept(messages))), count)


@for_fit_turns("history destroyed")
def _destroyed(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    """You deleted from the caller's list. The model must forget old turns, but the user's transcript must not."""
    messages[:] = fit_turns(messages, budget, count)
    return messages


@for_fit_turns("first message taken for the system's")
def _system_assumed(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    """You always keep the first message, but a chat need not have a system message. Its oldest question would stay
    for ever, and every cut would fall in the middle of a turn. Look at the role."""
    for start in range(1, len(messages), 2):
        if count(kept := messages[:1] + messages[start:]) <= budget:
            return kept
    raise ValueError


@for_fit_turns("last message never tried alone")
def _gives_up_early(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    """Your loop gives up before it has dropped every earlier turn. After one long reply, the chat would refuse even
    the shortest question."""
    if (kept := fit_turns(messages, budget, count)) == always_kept(messages):
        raise ValueError
    return kept


@for_fit_turns("system message not counted")
def _system_free(messages: Messages, budget: int, count: Callable[[Messages], int]) -> Messages:
    """The system message takes tokens too, so count the very list that you return. With long instructions, the prompt
    would overflow the context."""
    return fit_turns(messages, budget, lambda kept: count([m for m in kept if m["role"] != "system"]))


# render_user_bot

for_render_user_bot = Mistakes()


@for_render_user_bot("trailing space")
def _trailing_space(messages: Messages) -> str:
    """The prompt ends in a space. Words carry their space in front, so the model never saw a lone one before an answer,
    and starts with something odd."""
    return render_user_bot(messages) + " "


@for_render_user_bot("no generation prompt")
def _no_bot_line(messages: Messages) -> str:
    """The text ends with the user's message, so the model would simply go on with it. End on the bot's label."""
    return render_user_bot(messages).removesuffix("\n" + BOT)


@for_render_user_bot("forged turn let through")
def _forged(messages: Messages) -> str:
    """A line in a message starts with a speaker's label, and you passed it on as it was. To the model it is a turn, so
    a user can put words in the bot's mouth."""
    return render_user_bot(messages).replace(f"\n {USER}", f"\n{USER}").replace(f"\n {BOT}", f"\n{BOT}")


@for_render_user_bot("labels tidied")
def _tidied(messages: Messages) -> str:
    """The labels have a space after the "<". It looks like a slip, but the model was trained with it, and without it
    the tokens are different."""
    return render_user_bot(messages).replace(USER, "<user>:").replace(BOT, "<bot>:")


@for_render_user_bot("content stripped")
def _stripped(messages: Messages) -> str:
    """Llama's format strips content, and this one copies it as it is. Pasted code would lose the indent of its first
    line."""
    return render_user_bot([{**message, "content": message["content"].strip()} for message in messages])


@for_render_user_bot("forgery needs a space")
def _space_needed(messages: Messages) -> str:
    """You look for a label with a space after its colon. A user who leaves that space out could still forge a
    turn."""
    return re.sub(f"\n ({USER}|{BOT})(?! )", r"\n\1", render_user_bot(messages))


@for_render_user_bot("space before the system message")
def _system_indented(messages: Messages) -> str:
    """A system message has no label, so no space goes before it either. With one, its first word is another token
    than the model was trained on."""
    return " " * (messages[0]["role"] == "system") + render_user_bot(messages)


@for_render_user_bot("replies not labelled")
def _unlabelled(messages: Messages) -> str:
    """The bot's role is "assistant", and its messages got no label. The model would read them as the user's words."""
    return render_user_bot(messages).replace(f"\n{BOT} ", "\n")
