import re

import jinja2


def headers_by_appending(messages, add_generation_prompt):
    text = "<|begin_of_text|>"
    for message in messages:
        text += "<|start_header_id|>{}<|end_header_id|>\n\n".format(message["role"])
        text += message["content"].strip() + "<|eot_id|>"
    return text + "<|start_header_id|>assistant<|end_header_id|>\n\n" if add_generation_prompt else text


def headers_by_jinja(messages, add_generation_prompt):
    source = (
        "<|begin_of_text|>{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
        "{{ m.content.strip() }}{{ '' if m.open else '<|eot_id|>' }}{% endfor %}"
    )
    opening = [{"role": "assistant", "content": "", "open": True}] * add_generation_prompt
    return jinja2.Template(source).render(messages=messages + opening)


def once_by_looking_at_the_ids(tokenizer, text):
    ids = tokenizer(text)["input_ids"]
    return ids[1:] if ids[:2] == [tokenizer.bos_token_id] * 2 else ids


def once_by_looking_at_the_text(tokenizer, text):
    has_bos = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
    return tokenizer.encode(text, add_special_tokens=not has_bos)


def ends_by_branches(tokenizer, configured, turn_end):
    ids = {tokenizer.eos_token_id, tokenizer.get_vocab()[turn_end]}
    if isinstance(configured, int):
        ids.add(configured)
    elif configured:
        ids.update(configured)
    return ids


def ends_by_encoding(tokenizer, configured, turn_end):
    listed = [] if configured is None else [configured] if isinstance(configured, int) else configured
    return set(listed + tokenizer.encode(tokenizer.eos_token + turn_end, add_special_tokens=False))


def safely_from_pieces(tokenizer, messages):
    pieces = [("<|begin_of_text|>", False)]
    for message in [*messages, {"role": "assistant", "content": ""}]:
        pieces += [(f"<|start_header_id|>{message['role']}<|end_header_id|>", False)]
        pieces += [("\n\n" + message["content"].strip(), True), ("<|eot_id|>", False)]
    encoded = (tokenizer(text, add_special_tokens=False, split_special_tokens=split) for text, split in pieces[:-1])
    return [token for piece in encoded for token in piece.input_ids]


def safely_with_the_prefix_cut(tokenizer, messages):
    ids = tokenizer.encode("")
    for message in messages:
        ids += tokenizer.encode("<|start_header_id|>" + message["role"] + "<|end_header_id|>")[1:]
        ids += tokenizer.encode("\n\n" + message["content"].strip(), split_special_tokens=True)[1:]
        ids.append(tokenizer.vocab["<|eot_id|>"])
    return ids + tokenizer.encode("<|start_header_id|>assistant<|end_header_id|>\n\n")[1:]


def fit_by_deleting(messages, budget, count):
    kept, first = list(messages), int(messages[0]["role"] == "system")
    while count(kept) > budget:
        if len(kept) == first + 1:
            raise ValueError("too long")
        del kept[first : first + 2]
    return kept


def fit_by_choosing(messages, budget, count):
    system = [message for message in messages if message["role"] == "system"]
    options = [system + messages[i:] for i, message in enumerate(messages) if message["role"] == "user"]
    return max((option for option in options if count(option) <= budget), key=len)  # ValueError if there is none.


def user_bot_by_regex(messages):
    text = ""
    for message in messages:
        label = {"user": "< user>: ", "assistant": "< bot>: "}.get(message["role"], "")
        text += label + re.sub(r"\n(?=< (user|bot)>:)", "\n ", message["content"]) + "\n"
    return text + "< bot>:"


def user_bot_by_lines(messages):
    lines = []
    for message in messages:
        first, *rest = message["content"].split("\n")
        name = "bot" if message["role"] == "assistant" else message["role"]
        lines.append(first if name == "system" else f"< {name}>: {first}")
        lines += [" " * line.startswith(("< user>:", "< bot>:")) + line for line in rest]
    return "\n".join(lines) + "\n< bot>:"


RIGHT = {
    "render_headers": [headers_by_appending, headers_by_jinja],
    "encode_once": [once_by_looking_at_the_ids, once_by_looking_at_the_text],
    "end_token_ids": [ends_by_branches, ends_by_encoding],
    "encode_safely": [safely_from_pieces, safely_with_the_prefix_cut],
    "fit_turns": [fit_by_deleting, fit_by_choosing],
    "render_user_bot": [user_bot_by_regex, user_bot_by_lines],
}
