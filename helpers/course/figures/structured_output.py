"""Lesson 18's figures."""

import math

from helpers.course.figures.canvas import Box, Canvas

_RADIUS = 17


def _state(canvas: Canvas, x: float, y: float, number: int, accepting: bool = False) -> Box:
    """An accepting state is green, and has a double ring."""
    if accepting:
        canvas.circle((x, y), _RADIUS, style="green")
        canvas.circle((x, y), _RADIUS - 4, str(number), "green")
    else:
        canvas.circle((x, y), _RADIUS, str(number), "blue")
    return Box(x - _RADIUS, y - _RADIUS, 2 * _RADIUS, 2 * _RADIUS)


def _move(canvas: Canvas, source: Box, target: Box, character: str, style: str = "plain") -> None:
    """Draw a straight arrow between two states, with its character above it."""
    (x0, y0), (x1, y1) = source.centre, target.centre
    length = math.dist(source.centre, target.centre)
    dx, dy = _RADIUS * (x1 - x0) / length, _RADIUS * (y1 - y0) / length
    canvas.arrow((x0 + dx, y0 + dy), (x1 - dx, y1 - dy), style=style, weight=1.2 if style == "plain" else 2.2)
    canvas.text((x0 + x1) / 2, (y0 + y1) / 2 - 13, character, style, size=14, code=True)


def _start(canvas: Canvas, first: Box) -> None:
    x, y = first.left
    canvas.arrow((x - 22, y), first.left)
    canvas.text(x - 26, y, "start", align="right")


def laugh() -> Canvas:
    """A machine with four states. The character h leads from state 0 to state 1, and a leads on to state 2. From state
    2, h leads back to state 1, and an exclamation mark leads to state 3. States 2 and 3 are accepting."""
    canvas = Canvas("A state machine that accepts ha, ha!, haha, haha! and so on", height=190)
    states = [_state(canvas, 110 + 120 * number, 80, number, accepting=number >= 2) for number in range(4)]
    _start(canvas, states[0])
    for source, target, character in zip(states, states[1:], "ha!", strict=False):
        _move(canvas, source, target, character)
    canvas.arrow(states[2].bottom, states[1].bottom, bend=-0.4)
    canvas.text(290, 134, "h", size=14, code=True)
    canvas.legend(90, 168, blue="the text must go on", green="accepting: the text may end here")
    return canvas


def spanning() -> Canvas:
    """Three tokens are walked from state 1. The token a leads to state 2. The token aha passes through states 2 and 1,
    and ends in state 2. The token aa reaches state 2, which has no move for a, so the whole token is refused."""
    canvas = Canvas("A token is allowed only if every one of its characters has a move", height=240)
    canvas.text(16, 48, "token", "faint", align="left")
    canvas.text(93, 48, "its walk from state 1", "faint", align="left")
    for y, token, numbers in [(90, "a", [1, 2]), (148, "aha", [1, 2, 1, 2]), (206, "aa", [1, 2])]:
        is_allowed = len(numbers) > len(token)
        canvas.tokens(16, y - 12, [token], "orange", 48)
        states = [_state(canvas, 110 + 100 * place, y, number, number == 2) for place, number in enumerate(numbers)]
        for source, target, character in zip(states, states[1:], token, strict=False):
            _move(canvas, source, target, character)
        if not is_allowed:
            canvas.arrow(states[-1].right, canvas.box(293, y - 12, 76, 24, "no move", "red").left, style="red")
            canvas.text(260, y - 13, token[-1], "red", size=14, code=True)
        canvas.text(456, y, *(("allowed", "green") if is_allowed else ("refused", "red")), align="left", bold=True)
    return canvas


def masking() -> Canvas:
    """In state 1, the mask allows the tokens a, aha and a with an exclamation mark. The model's highest logit, 3.0, is
    the end token's. The mask turns it and the other ruled-out logits into minus infinity, so aha wins with 1.5."""
    canvas = Canvas("In state 1, the best token that the mask allows is chosen", height=215)
    tokens, logits = ["h", "a", "!", "ha", "aha", "a!", "hh", "end"], [0.2, 0.9, 2.1, -0.4, 1.5, -1.0, -2.3, 3.0]
    allowed = [token.startswith("a") for token in tokens]
    masked = [logit if is_allowed else "-inf" for logit, is_allowed in zip(logits, allowed, strict=True)]

    def style(row: int, column: int) -> str:
        return "purple" if row == 0 else "green" if allowed[column] else "faint"

    canvas.text(110, 58, "token", align="right")
    for column, token in enumerate(tokens):
        canvas.text(116 + 51 * (column + 0.5), 58, token, code=True, bold=True)
    rows = ["model's logit", "mask", "masked logit"]
    cells = canvas.matrix(116, 74, [logits, allowed, masked], (51, 28), rows, style=style)
    canvas.bracket(cells[2][4], cells[2][4], "chosen", "green")
    canvas.legend(116, 200, green="allowed", faint="ruled out")
    return canvas


def forced() -> Canvas:
    """A machine for yes, no and none. State 0 offers a choice of y or n. After y, the characters e and s are forced.
    After n, only o is forced, because state 4 is accepting: the text may end there as no, or go on to none."""
    canvas = Canvas("Where a state leaves one way to go on, the character is forced", height=235)
    places = {0: (92, 116), 1: (200, 72), 2: (330, 72), 3: (190, 160), 4: (285, 160), 5: (380, 160), 6: (485, 116)}
    states = {number: _state(canvas, *place, number, number in (4, 6)) for number, place in places.items()}
    _start(canvas, states[0])
    for source, character, target in [(0, "y", 1), (0, "n", 3), (4, "n", 5)]:
        _move(canvas, states[source], states[target], character)
    for source, character, target in [(1, "e", 2), (2, "s", 6), (3, "o", 4), (5, "e", 6)]:
        _move(canvas, states[source], states[target], character, "orange")
    for x, style, weight, meaning in [(110, "plain", 1.2, "the model chooses"), (310, "orange", 2.2, "forced")]:
        canvas.arrow((x, 212), (x + 34, 212), style=style, weight=weight)
        canvas.text(x + 42, 212, meaning, style, align="left")
    return canvas


def boundary() -> Canvas:
    """In training, the space and the word Lima are one token. Forcing every token makes the space a token of its own,
    and the model does not expect a word after that. Holding the space back lets the model choose the usual token."""
    canvas = Canvas("The last forced token can cut a usual token in two", height=262)
    start = [" of", " Peru", " is"]
    lines = [(52, "as in\ntraining"), (112, "every token\nforced"), (192, "last token\nheld back")]
    for y, name in lines:
        canvas.text(16, y + 12, name, align="left")
    canvas.tokens(130, 52, [*start, " Lima"], width=62)
    cut = canvas.tokens(130, 112, [*start, " ", "?"], ["orange"] * 4 + ["red"], 62)
    canvas.bracket(cut[0], cut[3], "forced", "orange")
    canvas.bracket(cut[4], cut[4], "no word expected", "red")
    whole = canvas.tokens(130, 192, [*start, " Lima"], ["orange"] * 3 + ["green"], 62)
    canvas.bracket(whole[0], whole[2], "forced", "orange")
    canvas.bracket(whole[3], whole[3], "chosen", "green")
    return canvas


def rounds() -> Canvas:
    """The model reads the conversation and writes a reply. If the reply has no call, it is the answer. If it has a
    call, your program runs the tool, adds the result to the conversation, and asks the model again."""
    canvas = Canvas("The model only writes text, and your program runs the tools", height=240)
    conversation = canvas.box(16, 56, 120, 44, "the\nconversation", "blue")
    model = canvas.box(190, 56, 130, 44, "the model\nwrites a reply", "purple")
    question = canvas.box(374, 56, 150, 44, "does the reply\nhold a call?")
    tool = canvas.box(190, 150, 130, 44, "your program\nruns the tool", "orange")
    answer = canvas.box(424, 150, 100, 44, "the reply is\nthe answer", "green")
    canvas.arrow(conversation.right, model.left)
    canvas.arrow(model.right, question.left)
    canvas.arrow((396, 100), (396, 172), tool.right, style="orange")
    canvas.text(388, 125, "yes", "orange", align="right")
    canvas.arrow((474, 100), answer.top, style="green")
    canvas.text(482, 125, "no", "green", align="left")
    canvas.arrow(tool.left, (76, 172), conversation.bottom, style="orange")
    canvas.text(16, 200, "the call and its result\nare added as messages", "orange", align="left")
    return canvas
