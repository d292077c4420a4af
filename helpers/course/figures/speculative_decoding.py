"""Lesson 13's figures."""

from helpers.course.figures.canvas import Box, Canvas

_DRAFT = [" stairs", " at", " dusk", " and"]
_BEST = [" stairs", " at", " dawn", " and", " lit"]
_TARGET, _DRAFTED = [0.5, 0.3, 0.2], [0.2, 0.2, 0.6]


def _through(canvas: Canvas, fed: Box, model: Box, chosen: Box) -> None:
    """Draw the arrows from a token down into the model, and from the model down to its choice."""
    x = fed.centre[0]
    canvas.arrow(fed.bottom, (x, model.y))
    canvas.arrow((x, model.bottom[1]), chosen.top)


def passes() -> Canvas:
    """Plain decoding feeds the, stairs and at in three passes, and reads all the weights three times. If the three
    tokens are known in advance, one pass reads the weights once and gives the same three choices."""
    canvas = Canvas("Tokens that are known in advance can share one pass", height=370)
    tokens = [" the", *_BEST[:3]]
    canvas.text(16, 48, "Plain decoding: each pass needs the choice of the pass before it", align="left")
    for step in range(3):
        x = 90 + 150 * step
        (fed,) = canvas.tokens(x + 22, 66, [tokens[step]], "blue", 66)
        (chosen,) = canvas.tokens(x + 22, 160, [tokens[step + 1]], "green", 66)
        _through(canvas, fed, canvas.box(x, 110, 110, 30, "read weights", "purple"), chosen)
        if step < 2:
            canvas.arrow(chosen.right, (x + 130, 172), (x + 130, 78), (x + 172, 78), style="green")
    canvas.text(16, 218, "With the three tokens known: one pass", align="left")
    model = canvas.box(90, 280, 410, 30, "read weights once", "purple")
    for step in range(3):
        x = 112 + 150 * step
        (fed,) = canvas.tokens(x, 236, [tokens[step]], "blue", 66)
        (chosen,) = canvas.tokens(x, 330, [tokens[step + 1]], "green", 66)
        _through(canvas, fed, model, chosen)
    for y in (78, 248):
        canvas.text(16, y, "fed", "faint", align="left")
        canvas.text(16, y + 94, "chosen", "faint", align="left")
    return canvas


def lookup() -> Canvas:
    """The text ends with climbed the stairs. The same three tokens occur earlier, followed by at dusk and. Those three
    following tokens are copied to the end of the text, as the draft."""
    canvas = Canvas("Prompt lookup copies what followed the ending last time", height=225)
    ending, draft = [" climbed", " the", " stairs"], [" at", " dusk", " and"]
    styles = ["plain"] + ["blue"] * 3
    canvas.text(16, 84, "earlier", align="left")
    earlier = canvas.tokens(80, 72, [" keeper", *ending, *draft, " lit"], styles + ["plain"] * 4)
    canvas.bracket(earlier[1], earlier[3], "2. the same tokens", "blue", above=True)
    canvas.bracket(earlier[4], earlier[6], "3. what followed", above=True)
    canvas.text(16, 162, "now", align="left")
    now = canvas.tokens(80, 150, [" keeper", *ending, *draft], styles + ["orange"] * 3)
    canvas.bracket(now[1], now[3], "1. the ending", "blue")
    canvas.bracket(now[4], now[6], "4. the draft", "orange")
    canvas.arrow(now[2].top, earlier[2].bottom, style="blue")
    canvas.text(now[2].centre[0] - 8, 123, "search", "blue", align="right")
    canvas.arrow(earlier[5].bottom, now[5].top, style="orange")
    canvas.text(now[5].centre[0] + 8, 123, "copy", "orange", align="left")
    return canvas


def verification() -> Canvas:
    """One pass is fed the, and the draft stairs at dusk and. The model chooses stairs, at, dawn, and, lit. The first
    two choices match the draft. Dusk is rejected in favour of dawn, and the two choices after that are not used."""
    canvas = Canvas("One pass gives the model's choice at every position of the draft", height=320)
    left, width = 130, 76
    fed = canvas.tokens(left, 68, [" the", *_DRAFT], ["blue"] + ["orange"] * 4, width)
    canvas.bracket(fed[0], fed[0], "newest", "blue", above=True)
    canvas.bracket(fed[1], fed[4], "the draft", "orange", above=True)
    model = canvas.box(left, 112, fed[4].right[0] - left, 28, "one pass of the model", "purple")
    chosen = canvas.tokens(left, 160, _BEST, ["green"] * 3 + ["faint"] * 2, width)
    for token, choice in zip(fed, chosen, strict=True):
        _through(canvas, token, model, choice)
    guessed = canvas.tokens(left, 208, _DRAFT, ["orange", "orange", "red", "faint"], width)
    verdicts = [("accepted", "green"), ("accepted", "green"), ("rejected", "red"), ("too late", "faint")]
    for box, guess, best, (verdict, style) in zip(guessed, _DRAFT, _BEST[:-1], verdicts, strict=True):
        canvas.text(box.centre[0], 196, "=" if guess == best else "≠", style, size=14)
        canvas.text(box.centre[0], 246, verdict, style)
    canvas.tokens(left, 276, _BEST[:3], "green", width)
    for y, name in [(80, "fed"), (172, "model's choice"), (220, "draft's guess"), (288, "settled")]:
        canvas.text(16, y, name, align="left")
    return canvas


def rollback() -> Canvas:
    """After the pass, the cache ends with the stairs at dusk and. The crop removes dusk and. The reply now ends with
    the stairs at dawn, so the cache holds all of the text except dawn."""
    canvas = Canvas("The crop removes the rejected tokens from the cache", height=265)
    kept = ["...", " the", *_DRAFT[:2]]
    left, width = 136, 62
    lines = [(56, "cache after\nthe pass"), (132, "cache after\nthe crop"), (192, "the text so far")]
    for y, name in lines:
        canvas.text(16, y + 12, name, align="left")
    fed = canvas.tokens(left, 56, [*kept, *_DRAFT[2:]], ["blue"] * 4 + ["red"] * 2, width)
    canvas.bracket(fed[2], fed[3], "accepted", "blue")
    canvas.bracket(fed[4], fed[5], "thrown away", "red")
    canvas.tokens(left, 132, kept, "blue", width)
    text = canvas.tokens(left, 192, [*kept, _BEST[2]], ["blue"] * 4 + ["green"], width)
    canvas.bracket(text[4], text[4], "chosen, but not fed yet", "green")
    return canvas


def expected_tokens() -> Canvas:
    """Of 100 passes at an acceptance rate of 0.8, all 100 settle the target's own token, 80 also settle the first
    drafted token, and 64 also settle the second. That is 244 tokens, or 2.44 a pass."""
    canvas = Canvas("A draft of two tokens settles 1 + a + a² tokens on average", height=240)
    rate, left, full = 0.8, 140, 300
    names = ["the target's\nown token", "first drafted\ntoken", "second drafted\ntoken"]
    for position, (name, term) in enumerate(zip(names, ["1", "a", "a²"], strict=True)):
        y, share = 48 + 48 * position, rate**position
        canvas.text(16, y + 15, name, align="left")
        settled = canvas.box(left, y, full * share, 30, f"settled in {100 * share:.0f} passes", "green")
        canvas.text(456, y + 15, f"{term} = {share:g}" if position else term, align="left")
        if position:
            reached = rate ** (position - 1)
            canvas.box(settled.right[0], y, full * (reached - share), 30, f"{100 * (reached - share):.0f}", "red")
            if reached < 1:
                canvas.box(left + full * reached, y, full * (1 - reached), 30, f"{100 * (1 - reached):.0f}", "faint")
    canvas.line((452, 184), (524, 184))
    canvas.text(524, 198, f"{1 + rate + rate**2:.2f} tokens a pass", "green", align="right", bold=True)
    canvas.legend(left, 220, red="rejected", faint="not reached")
    return canvas


def acceptance_rule() -> Canvas:
    """Bars for three tokens. The draft model offers them with probabilities 0.2, 0.2 and 0.6, and 0.2 of each is kept.
    The rejected 0.4 of token 2 equals what the target is still owed: 0.3 for token 0, and 0.1 for token 1."""
    canvas = Canvas("The rejected probability is exactly what is still owed", height=352)
    left, unit = 76, 540
    halves = [(48, "The draft model offers, q", _DRAFTED, "red"), (196, "The target wants, p", _TARGET, "orange")]
    extras = []
    for top, heading, probabilities, style in halves:
        canvas.text(16, top, heading, align="left", bold=True)
        for token, probability in enumerate(probabilities):
            y, kept = top + 16 + 34 * token, min(_TARGET[token], _DRAFTED[token])
            canvas.text(16, y + 13, f"token {token}", align="left")
            canvas.box(left, y, unit * kept, 26, f"{kept:.1f}", "green")
            if extra := probability - kept:
                extras.append(canvas.box(left + unit * kept, y, unit * extra, 26, f"{extra:.1f}", style))
    rejected, *owed = extras
    for box in owed:
        canvas.arrow(rejected.right, (412, rejected.right[1]), (412, box.right[1]), box.right, style="orange")
        canvas.text(420, box.right[1], f"{box.width / rejected.width:.0%} of them", "orange", align="left")
    canvas.text(420, 180, "replacements", "orange", align="left")
    canvas.legend(left, 330, green="accepted", red="rejected", orange="still owed")
    return canvas


def two_dice() -> Canvas:
    """Token 2 is accepted if its random number falls in the first third of the range from 0 to 1. The number 0.1
    accepts it, and one more token is drawn from the target's next distribution. The number 0.4 rejects it, and a token
    is drawn from the leftover in its place."""
    canvas = Canvas("A random number below p / q = 1/3 accepts token 2", height=250)
    chance, left, unit = _TARGET[2] / _DRAFTED[2], 24, 240
    for y, die in [(84, 0.1), (184, 0.4)]:
        canvas.box(left, y, unit * chance, 24, "accept", "green")
        canvas.box(left + unit * chance, y, unit * (1 - chance), 24, "reject", "red")
        for value, label in [(0, "0"), (chance, "1/3"), (1, "1")]:
            canvas.text(left + unit * value, y + 36, label, size=11)
        canvas.arrow((left + unit * die, y - 22), (left + unit * die, y))
        canvas.text(left + unit * die, y - 32, f"{die}")
        canvas.arrow((left + unit + 8, y + 12), (302, y + 12))
        if die < chance:
            first = canvas.box(310, y, 30, 24, "2", "green", code=True)
            last = canvas.box(343, y, 181, 24, "drawn from the next p", "orange")
        else:
            first = last = canvas.box(310, y, 214, 24, "drawn from the leftover", "orange")
        canvas.bracket(first, last, "two settled tokens" if die < chance else "one settled token")
    return canvas
