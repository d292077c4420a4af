"""Lesson 14's figures."""

from helpers.course.engine import safe_to_show
from helpers.course.figures.canvas import Canvas

# Each request's cached tokens, and the tokens that it feeds in this step.
_REQUESTS = {"A": (["Find", " the"], [" hole"]), "B": (["Good"], [" morning"]), "C": ([], ["Is", " it", " safe"])}
_PACK = [token for _, new in _REQUESTS.values() for token in new]


def _titled(title: str, height: int) -> Canvas:
    c = Canvas(height)
    c.text(16, 18, title, align="left", bold=True)
    return c


def engine_map() -> Canvas:
    """A map of the engine. send gets its reply from stream_text, which gets tokens from serve. serve calls
    borrow_cache and packed_logits. packed_logits runs the decoder, which calls packed_attention in every layer.
    Five of these six functions rely on functions from lessons 01, 04 and 05."""
    c = _titled("Six new functions join the parts that you have written", 452)
    names = ["6 send", "5 stream_text", "4 serve", "2 packed_logits", "ShortDecoder", "1 packed_attention"]
    links = ["asks for text", "asks for a token", "in every step", "one forward pass", "in every layer"]
    boxes = [
        c.box(16, 44 + 68 * index, 150, 30, name, "orange" if name[0].isdigit() else "purple", code=True)
        for index, name in enumerate(names)
    ]
    for upper, lower, link in zip(boxes, boxes[1:], links, strict=False):
        c.arrow((40, upper.bottom[1]), (40, lower.y))
        c.text(48, lower.y - 19, link, "faint", align="left", size=11)
    send, stream, serve, _, _, attention = boxes
    borrow = c.box(206, 248, 120, 30, "3 borrow_cache", "orange", code=True)
    c.arrow((serve.right[0], serve.y + 24), (226, serve.y + 24), (226, borrow.y))
    c.text(234, borrow.y - 19, "for a new request", "faint", align="left", size=11)
    earlier = [
        (send, "05 first_kept_turn"),
        (stream, "01 cut_at_stop\n   safe_to_show"),
        (serve, "01 keep_top_k, ...\n   to choose a token"),
        (borrow, "05 reusable_prefix\n   crop_cache"),
        (attention, "04 cached_attention\n   attend, rotate"),
    ]
    for caller, label in earlier:
        part = c.box(362, caller.y - 6, 162, 42, style="blue")
        c.text(370, part.centre[1], label, align="left", code=True)
        c.arrow(caller.right, part.left, style="blue")
    c.legend(16, 436, orange="exercises 1 to 6", blue="from lessons 01, 04 and 05", purple="supplied")
    return c


def packing() -> Canvas:
    """A and B feed one token each, and C feeds three. A padded batch makes that a rectangle of nine tokens, four of
    which are padding. A pack lays the five real tokens end to end, with the counts 1, 1 and 3."""
    c = _titled("A pack holds the same new tokens, with no padding", 300)
    width = max(len(new) for _, new in _REQUESTS.values())
    c.text(16, 50, f"a padded batch: shape [{len(_REQUESTS)}, {width}]", align="left")
    for index, (name, (cached, new)) in enumerate(_REQUESTS.items()):
        y, padding = 66 + 28 * index, width - len(new)
        c.text(60, y + 12, name, align="right")
        boxes = c.tokens(72, y, ["pad"] * padding + new, ["faint"] * padding + ["orange"] * len(new), width=76)
        c.text(boxes[-1].right[0] + 12, y + 12, "decode" if cached else "prefill", "faint", align="left")

    c.text(16, 176, f"a pack: shape [1, {len(_PACK)}]", align="left")
    pack = c.tokens(72, 192, _PACK, "orange", width=76)
    start = 0
    for name, (_, new) in _REQUESTS.items():
        c.bracket(pack[start], pack[start + len(new) - 1], f"{name}: count {len(new)}")
        start += len(new)
    c.legend(16, 278, orange="a token that must be computed", faint="computed for nothing")
    return c


def one_pass() -> Canvas:
    """The linear layers run once on the whole pack of five tokens. Attention splits the pack into three pieces, and
    each piece attends only to its own request's cache. The logits are read at indices 0, 1 and 4 of the pack."""
    c = _titled("Only attention takes the pack apart", 424)
    c.text(16, 48, "index", "faint", align="left", size=11)
    c.text(16, 72, "pack", align="left")
    pack = c.tokens(74, 60, _PACK, "orange", width=76)
    before = c.box(16, 106, 508, 28, "linear layers make queries, keys and values: whole pack", "purple")
    after = c.box(16, 290, 508, 28, "the rest of the layer, with its MLP: whole pack", "purple")
    for index, token in enumerate(pack):
        c.text(token.centre[0], 48, str(index), "faint", size=11)
        c.arrow(token.bottom, (token.centre[0], before.y))

    end = 0
    for index, (name, (cached, new)) in enumerate(_REQUESTS.items()):
        start, end = end, end + len(new)
        lane = c.box(16 + 173 * index, 166, 162, 96)
        c.arrow((lane.centre[0], before.bottom[1]), lane.top)
        c.text(lane.centre[0] + 8, 150, f"{start}:{end}", align="left", code=True)
        c.text(lane.x + 12, 182, f"attention for {name}", align="left")
        tokens = c.tokens(lane.x + 12, 196, cached + new, ["blue"] * len(cached) + ["orange"] * len(new))
        for position, token in enumerate(tokens):
            c.text(token.centre[0], 232, str(position), "faint", size=11)
        c.text(lane.x + 12, 249, f"positions in {name}'s text", "faint", align="left", size=11)
        c.arrow(lane.bottom, (lane.centre[0], after.y))

        logits = c.box(pack[end - 1].x, 346, 76, 24, f"{name}'s logits", "green")
        c.arrow((logits.centre[0], after.bottom[1]), logits.top, style="green")
        c.text(logits.centre[0], 382, f"index {end - 1}", "faint", size=11)
    c.text(16, 358, "after all\nlayers", "faint", align="left", size=11)
    c.legend(16, 408, blue="in the request's own cache", orange="fed in this pass")
    return c


def borrowing() -> Canvas:
    """A new prompt is compared with the cached ids of two kept requests. A offers 3 tokens, and B offers 5. The new
    request borrows B's 5 tokens, and feeds only the other 3."""
    c = _titled("A new request borrows the longest prefix on offer", 276)
    opening = ["Be", " brief", "."]
    prompt = [*opening, " Hi", " Hello", "!", " Open", "?"]
    kept = {"A": [*opening, " Price", "?", " Ten"], "B": [*opening, " Hi", " Hello", "!"]}
    offers = []
    for index, (name, tokens) in enumerate(kept.items()):
        y, cached = 48 + 40 * index, tokens[:-1]
        offer = max(length for length in range(len(cached) + 1) if cached[:length] == prompt[:length])
        c.text(16, y + 12, f"kept {name}", align="left")
        boxes = c.tokens(84, y, tokens, ["blue"] * offer + ["plain"] * (len(cached) - offer) + ["faint"], width=52)
        c.text(boxes[-1].right[0] + 12, y + 12, f"offers {offer}", "blue", align="left")
        offers.append(offer)

    best = max(offers)
    c.text(16, 168, "new", align="left")
    new = c.tokens(84, 156, prompt, ["blue"] * best + ["orange"] * (len(prompt) - best), width=52)
    for lent, borrowed in zip(boxes[:best], new, strict=False):
        c.arrow(lent.bottom, borrowed.top, style="blue")
    c.bracket(new[0], new[best - 1], "borrowed from B", "blue")
    c.bracket(new[best], new[-1], "still to feed", "orange")
    c.legend(16, 234, blue="cached, and matches the new prompt", plain="cached, but differs")
    c.legend(16, 256, faint="chosen but never fed, so not cached")
    return c


def sharing_tensors() -> Canvas:
    """If a lender and a borrower hold one LayerCache, cropping it to 3 tokens takes 2 tokens from the lender too. If
    each has its own LayerCache, both can point into one tensor, and the lender still has all 5 tokens."""
    c = _titled("Share the tensors, but not the LayerCache", 280)
    words = ["Be", " brief", ".", " Hi", " Hello"]
    c.line((270, 42), (270, 264), style="faint")

    c.text(16, 50, "Wrong: one LayerCache for both", "red", align="left")
    only = c.box(86, 122, 100, 28, "LayerCache", code=True)
    for x, name in ((76, "borrower"), (196, "lender")):
        c.text(x, 82, name)
        c.arrow((x, 94), (only.centre[0] + (x - only.centre[0]) / 3, only.y))
    cropped = c.tokens(32, 200, words, ["blue"] * 3 + ["red"] * 2)
    c.bracket(cropped[0], cropped[2], "3 tokens", "blue", above=True)
    c.arrow((106, only.bottom[1]), (90, 170))
    c.text(16, 250, "The crop costs the lender 2 tokens.", "red", align="left")

    c.text(286, 50, "Right: a LayerCache each", "green", align="left")
    shared = c.tokens(290, 200, words, "blue")
    for x, name in ((340, "borrower"), (464, "lender")):
        c.text(x, 82, name)
        c.arrow((x, 94), c.box(x - 50, 122, 100, 28, "LayerCache", code=True).top)
    c.bracket(shared[0], shared[2], "3 tokens", "blue", above=True)
    c.arrow((340, 150), (340, 170))
    c.bracket(shared[0], shared[-1], "all 5 tokens", "green")
    c.arrow((506, 150), (506, 244), (436, 244))
    return c


def serving_loop() -> Canvas:
    """Four steps of the loop, with a batch size of 2. A is admitted in step 1. B is admitted in step 2, and retires in
    the same step. C takes B's place in step 3. A chosen token is fed in the next step, unless it ends a reply."""
    c = _titled("Every step admits, runs one pass, chooses and retires", 334)
    steps = [
        ("A", "A0 A1 A2 A3", "A4", ""),
        ("B", "A4 B2 B3", "A5 B4", "B"),
        ("C", "A5 C2 C3", "A6 C4", ""),
        ("", "A6 C4", "A7 C5", "A, C"),
    ]
    for x, name in ((16, "step"), (62, "admit"), (170, "forward: the pack"), (344, "choose, yield"), (470, "retire")):
        c.text(x, 52, name, align="left")
    for index, (admitted, pack, chosen, retired) in enumerate(steps):
        y = 76 + 58 * index
        c.line((16, y - 11), (524, y - 11), style="faint", weight=0.5)
        c.text(28, y + 12, str(index + 1), bold=True)
        c.text(62, y + 12, f"{admitted}, borrows 2" if admitted and index else admitted, align="left")
        fed = c.tokens(170, y, pack.split(), "orange", width=32)
        decoding = sum(token[0] != admitted for token in pack.split())
        for phase, boxes in (("decode", fed[:decoding]), ("prefill", fed[decoding:])):
            if boxes:
                c.text((boxes[0].x + boxes[-1].right[0]) / 2, y + 34, phase, "faint", size=11)
        c.arrow((fed[-1].right[0] + 4, y + 12), c.tokens(344, y, chosen.split(), "green", width=32)[0].left)
        c.text(470, y + 12, retired, align="left")
    c.legend(16, 314, orange="fed in this step", green="chosen in this step")
    return c


def _stream(c: Canvas, top: float, arrivals: list[tuple[str, str]], stops: list[str]) -> None:
    """Draw a line for each token and the text that it completes. An empty token means that the tokens have run out."""
    shown = ""
    for index, (token, text) in enumerate(arrivals):
        y = top + 29 * index
        safe = safe_to_show(text.rstrip("\ufffd"), stops) if token else text
        if token:
            c.tokens(16, y, [token])
        else:
            c.text(16, y + 12, "no more tokens", "faint", align="left")
        pieces = {"blue": shown, "green": safe[len(shown) :], "orange": text[len(safe) :]}
        styles = [style for style, piece in pieces.items() if piece]
        c.tokens(170, y, [pieces[style] for style in styles], styles)
        shown = safe


def streaming() -> Canvas:
    """With the stop string "day, Fri", the stream holds back "day" and then "day,", and yields them once " then" rules
    the stop string out. In the name Győr, it holds back half a character until the second half arrives."""
    c = _titled("A stream holds back text until it is safe to show", 436)
    c.text(16, 46, "token", "faint", align="left", size=11)
    c.text(170, 46, "the whole reply so far, decoded", "faint", align="left", size=11)
    c.text(16, 70, 'With the stop string "day, Fri"', align="left")
    tokens = [" Thursday", ",", " then", " Monday", ""]
    _stream(c, 86, [(token, "".join(tokens[: index + 1])) for index, token in enumerate(tokens)], ["day, Fri"])
    c.line((16, 240), (524, 240), style="faint")
    c.text(16, 260, 'With a letter that takes two tokens: the "ő" of "Győr"', align="left")
    _stream(c, 276, [(" Gy", " Gy"), ("\ufffd", " Gy\ufffd"), ("\ufffd", " Győ"), ("r", " Győr")], [])
    c.legend(16, 416, blue="shown earlier", green="yielded now", orange="held back")
    return c
