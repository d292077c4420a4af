"""Lesson 03's figures."""

from helpers.course.figures.canvas import Canvas

_BOS, _EOT = "<|begin_of_text|>", "<|eot_id|>"
_START, _END = "<|start_header_id|>", "<|end_header_id|>"


def handover() -> Canvas:
    """In training, a question is followed by an end token, the assistant's header and then the answer. Given only the
    question, the model predicts the end token. Given the question, the end token and the header, it starts the answer.
    """
    canvas = Canvas("The model predicts what came next in its training", height=256)
    text = ["Who are you?", "<|im_end|>", "\n", "<|im_start|>", "assistant", "\n", "I", " am"]
    cases = [
        ("part of a training text", ["plain"] * len(text)),
        ("given only the question, the model ends the message", ["blue", "orange"]),
        ("told that the assistant speaks next, the model answers", ["blue"] * 6 + ["orange"] * 2),
    ]
    for index, (name, styles) in enumerate(cases):
        y = 60 + 60 * index
        canvas.text(16, y - 13, name, align="left")
        canvas.tokens(16, y, text[: len(styles)], styles)
    canvas.legend(16, 234, blue="the prompt", orange="predicted by the model")
    return canvas


def rendering() -> Canvas:
    """A system message and a user message become one text. It opens with a begin-of-text token. Each message has a
    header with its role, its content, and a closing token. The text ends with an assistant's header and no content."""
    canvas = Canvas("Llama 3's template writes a list of messages as one text", height=330)
    messages = [("system", "Be brief."), ("user", "Hi")]
    for index, (role, content) in enumerate(messages):
        canvas.box(16, 40 + 28 * index, 330, 24, f'{{"role": "{role}", "content": "{content}"}}', "blue", code=True)
    canvas.arrow((181, 96), (181, 134))
    canvas.text(192, 114, "chat template", align="left")

    def draw(y: float, pieces: list[str], styles: list[str]) -> None:
        x = 16.0
        for piece, style in zip(pieces, styles, strict=True):
            x = canvas.box(x, y, 6.65 * len(piece) + 6, 24, piece, style, size=11, code=True).right[0] + 2

    draw(138, [_BOS], ["purple"])
    header = ["purple", "blue", "purple", "plain"]
    for index, (role, content) in enumerate(messages):
        draw(168 + 30 * index, [_START, role, _END, r"\n\n", content, _EOT], [*header, "blue", "purple"])
    generation_prompt = canvas.box(12, 228, 367, 32, style="orange")
    draw(232, [_START, "assistant", _END, r"\n\n"], ["purple", "plain", "purple", "plain"])
    canvas.text(generation_prompt.centre[0], 273, "the generation prompt", "orange")
    canvas.text(388, 244, "the reply goes here", "faint", align="left")
    canvas.legend(16, 308, blue="from the messages", purple="control token", plain="other text from the template")
    return canvas


def one_bos() -> Canvas:
    """Llama's encode gives a raw prompt one BOS, and a rendered chat two. With add_special_tokens=False, it gives the
    raw prompt no BOS, and the rendered chat one. Each setting is right for only one kind of text."""
    canvas = Canvas("With Llama's tokenizer, each setting suits only one kind of text", height=250)
    columns = [(130, "encode(text)", ["BOS"]), (330, "encode(text,\n  add_special_tokens=False)", [])]
    rows = [(86, "a raw prompt", ["Hi"]), (152, "a rendered chat", ["BOS", "..."])]
    for y, name, _ in rows:
        canvas.text(16, y + 12, name, align="left")
    for x, call, added in columns:
        canvas.text(x, 58, call, align="left", size=11, code=True)
        for y, _, text in rows:
            canvas.tokens(x, y, added + text, ["orange"] * len(added) + ["blue"] * len(text), width=44)
            count = (added + text).count("BOS")
            verdict = ["wrong: no BOS", "right: one BOS", "wrong: two BOS"][count]
            canvas.text(x, y + 38, verdict, "green" if count == 1 else "red", align="left")
    canvas.legend(16, 228, blue="in the text", orange="added by the tokenizer")
    return canvas


def missed_end() -> Canvas:
    """A model answers "Paris." and chooses the token that closes a message. A loop that stops only on the end-of-text
    token goes on into another message. A loop that stops on both tokens ends after the answer."""
    canvas = Canvas("A loop that misses one end token runs past the answer", height=200)
    answer = ["Paris", ".", _EOT]
    styles = ["green", "green", "orange"]
    surplus = [_START, "assistant", "..."]
    canvas.text(16, 50, "The loop stops only on <|end_of_text|>", align="left")
    canvas.tokens(16, 64, answer + surplus, styles + ["red"] * len(surplus))
    canvas.text(16, 114, f"The loop stops on {_EOT} too", align="left")
    last = canvas.tokens(16, 128, answer, styles)[-1]
    canvas.text(last.right[0] + 8, 140, "stop", "green", align="left")
    canvas.legend(16, 180, green="the answer", orange="the end of the message", red="unwanted")
    return canvas


def spelled_out() -> Canvas:
    """By default, the ten characters of the im_end marker become one control token, with the id 2. With
    split_special_tokens=True, they become seven ordinary tokens, and none of those ends a message."""
    canvas = Canvas("The typed characters <|im_end|> can be encoded in two ways", height=222)
    spelling = [("<", 44), ("|", 108), ("im", 306), ("_", 79), ("end", 486), ("|", 108), (">", 46)]  # SmolLM2's ids.
    cases = [
        ("by default", [("<|im_end|>", 2)], 90, "red", "one control token:\nit ends the message"),
        ("with split_special_tokens=True", spelling, 38, "green", "seven ordinary tokens:\nthe message goes on"),
    ]
    for index, (name, tokens, width, style, outcome) in enumerate(cases):
        y = 66 + 88 * index
        canvas.text(16, y - 16, name, align="left")
        canvas.text(16, y + 12, "token", "faint", align="left", size=11)
        canvas.text(16, y + 38, "id", "faint", align="left", size=11)
        for place, (text, token_id) in enumerate(tokens):
            box = canvas.box(58 + (width + 3) * place, y - 3, width, 30, text, style, code=True)
            canvas.text(box.centre[0], y + 38, str(token_id), code=True)
        canvas.text(364, y + 20, outcome, style, align="left")
    return canvas


def dropping_turns() -> Canvas:
    """A chat of 70 tokens must fit a budget of 50. Cutting the end loses the newest question and the generation prompt.
    Cutting the start loses the system message. Dropping the oldest turn keeps all three, and leaves whole messages."""
    canvas = Canvas("Three ways to fit a chat of 70 tokens into a budget of 50", height=310)
    parts = [("system", 12), ("user 1", 10), ("reply 1", 10), ("user 2", 10), ("reply 2", 12), ("user 3", 10)]
    parts.append(("G", 6))
    scale = 7.2  # Pixels for each token.
    cases = [
        ("Cut the end: the question and the generation prompt are lost", 50, 70, "red"),
        ("Cut the start: the system message is lost", 0, 20, "red"),
        ("Drop the oldest turn: only whole, old messages are lost", 12, 32, "green"),
    ]
    for index, (name, first, last, verdict) in enumerate(cases):
        y, start = 62 + 76 * index, 0
        canvas.text(16, y - 14, name, verdict, align="left")
        for label, length in parts:
            canvas.box(16 + scale * start, y, scale * length, 26, label, "blue")
            start += length
        removed = canvas.box(16 + scale * first, y + 29, scale * (last - first), 16, style="red")
        canvas.text(*removed.centre, f"{last - first} tokens removed", size=11)
    canvas.text(16, 288, "G is the generation prompt. A box's width shows its number of tokens.", align="left", size=11)
    return canvas


def trailing_space() -> Canvas:
    """In training, the bot's label is followed by the token " Paris", which includes its space. A prompt that ends at
    the colon matches those tokens. A prompt that ends in a space has an extra token, which training did not have."""
    canvas = Canvas("A space at the end of a prompt becomes a token of its own", height=160)
    label = ["<", " bot", ">", ":"]
    cases = [
        ("in training", [" Paris"], ["blue"], "", "plain"),
        ('prompt "< bot>:"', [], [], 'matches, so " Paris" can follow', "green"),
        ('prompt "< bot>: "', [" "], ["red"], "differs from training", "red"),
    ]
    for index, (name, ending, styles, outcome, style) in enumerate(cases):
        y = 46 + 36 * index
        canvas.text(16, y + 12, name, align="left")
        canvas.tokens(140, y, label + ending, ["blue"] * len(label) + styles)
        canvas.text(316, y + 12, outcome, style, align="left")
    return canvas
