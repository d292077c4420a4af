"""Lesson 14's figures."""

from helpers.course.engine import safe_to_show
from helpers.course.figures.canvas import Canvas

# Each request's cached tokens, and the tokens that it feeds in this step.
_REQUESTS = {"A": (["Find", " the"], [" hole"]), "B": (["Good"], [" morning"]), "C": ([], ["Is", " it", " safe"])}
_PACK = [token for _, new in _REQUESTS.values() for token in new]


def engine_map() -> Canvas:
    """A map of the engine. send gets its reply from stream_text, which gets tokens from serve. serve calls
    borrow_cache and packed_logits. packed_logits runs the decoder, which calls packed_attention in every layer.
    Five of these six functions rely on functions from lessons 01, 04 and 05."""
    canvas = Canvas("Six new functions join the parts that you have written", height=452)
    names = ["6 send", "5 stream_text", "4 serve", "2 packed_logits", "ShortDecoder", "1 packed_attention"]
    links = ["asks for text", "asks for a token", "in every step", "one forward pass", "in every layer"]
    boxes = [
        canvas.box(16, 44 + 68 * index, 150, 30, name, "orange" if name[0].isdigit() else "purple", code=True)
        for index, name in enumerate(names)
    ]
    for upper, lower, link in zip(boxes, boxes[1:], links, strict=False):
        canvas.arrow((40, upper.bottom[1]), (40, lower.y))
        canvas.text(48, lower.y - 19, link, "faint", align="left", size=11)
    send, stream, serve, _, _, attention = boxes
    borrow = canvas.box(206, 248, 120, 30, "3 borrow_cache", "orange", code=True)
    canvas.arrow((serve.right[0], serve.y + 24), (226, serve.y + 24), (226, borrow.y))
    canvas.text(234, borrow.y - 19, "for a new request", "faint", align="left", size=11)
    earlier = [
        (send, "05 first_kept_turn"),
        (stream, "01 cut_at_stop\n   safe_to_show"),
        (serve, "01 keep_top_k, ...\n   to choose a token"),
        (borrow, "05 reusable_prefix\n   crop_cache"),
        (attention, "04 cached_attention\n   attend, rotate"),
    ]
    for caller, label in earlier:
        part = canvas.box(362, caller.y - 6, 162, 42, style="blue")
        canvas.text(370, part.centre[1], label, align="left", code=True)
        canvas.arrow(caller.right, part.left, style="blue")
    canvas.legend(16, 436, orange="exercises 1 to 6", blue="from lessons 01, 04 and 05", purple="supplied")
    return canvas


def packing() -> Canvas:
    """A and B feed one token each, and C feeds three. A padded batch makes that a rectangle of nine tokens, four of
    which are padding. A pack lays the five real tokens end to end, with the counts 1, 1 and 3."""
    canvas = Canvas("A pack holds the same new tokens, with no padding", height=300)
    width = max(len(new) for _, new in _REQUESTS.values())
    canvas.text(16, 50, f"a padded batch: shape [{len(_REQUESTS)}, {width}]", align="left")
    for index, (name, (cached, new)) in enumerate(_REQUESTS.items()):
        y, padding = 66 + 28 * index, width - len(new)
        canvas.text(60, y + 12, name, align="right")
        boxes = canvas.tokens(72, y, ["pad"] * padding + new, ["faint"] * padding + ["orange"] * len(new), width=76)
        canvas.text(boxes[-1].right[0] + 12, y + 12, "decode" if cached else "prefill", "faint", align="left")

    canvas.text(16, 176, f"a pack: shape [1, {len(_PACK)}]", align="left")
    pack = canvas.tokens(72, 192, _PACK, "orange", width=76)
    start = 0
    for name, (_, new) in _REQUESTS.items():
        canvas.bracket(pack[start], pack[start + len(new) - 1], f"{name}: count {len(new)}")
        start += len(new)
    canvas.legend(16, 278, orange="a token that must be computed", faint="computed for nothing")
    return canvas


def one_pass() -> Canvas:
    """The linear layers run once on the whole pack of five tokens. Attention splits the pack into three pieces, and
    each piece attends only to its own request's cache. The logits are read at indices 0, 1 and 4 of the pack."""
    canvas = Canvas("Only attention takes the pack apart", height=424)
    canvas.text(16, 48, "index", "faint", align="left", size=11)
    canvas.text(16, 72, "pack", align="left")
    pack = canvas.tokens(74, 60, _PACK, "orange", width=76)
    before = canvas.box(16, 106, 508, 28, "linear layers make queries, keys and values: whole pack", "purple")
    after = canvas.box(16, 290, 508, 28, "the rest of the layer, with its MLP: whole pack", "purple")
    for index, token in enumerate(pack):
        canvas.text(token.centre[0], 48, str(index), "faint", size=11)
        canvas.arrow(token.bottom, (token.centre[0], before.y))

    end = 0
    for index, (name, (cached, new)) in enumerate(_REQUESTS.items()):
        start, end = end, end + len(new)
        lane = canvas.box(16 + 173 * index, 166, 162, 96)
        canvas.arrow((lane.centre[0], before.bottom[1]), lane.top)
        canvas.text(lane.centre[0] + 8, 150, f"{start}:{end}", align="left", code=True)
        canvas.text(lane.x + 12, 182, f"attention for {name}", align="left")
        tokens = canvas.tokens(lane.x + 12, 196, cached + new, ["blue"] * len(cached) + ["orange"] * len(new))
        for position, token in enumerate(tokens):
            canvas.text(token.centre[0], 232, str(position), "faint", size=11)
        canvas.text(lane.x + 12, 249, f"positions in {name}'s text", "faint", align="left", size=11)
        canvas.arrow(lane.bottom, (lane.centre[0], after.y))

        logits = canvas.box(pack[end - 1].x, 346, 76, 24, f"{name}'s logits", "green")
        canvas.arrow((logits.centre[0], after.bottom[1]), logits.top, style="green")
        canvas.text(logits.centre[0], 382, f"index {end - 1}", "faint", size=11)
    canvas.text(16, 358, "after all\nlayers", "faint", align="left", size=11)
    canvas.legend(16, 408, blue="in the request's own cache", orange="fed in this pass")
    return canvas


def borrowing() -> Canvas:
    """A new prompt is compared with the cached ids of two kept requests. A offers 3 tokens, and B offers 5. The new
    request borrows B's 5 tokens, and feeds only the other 3."""
    canvas = Canvas("A new request borrows the longest prefix on offer", height=276)
    opening = ["Be", " brief", "."]
    prompt = [*opening, " Hi", " Hello", "!", " Open", "?"]
    kept = {"A": [*opening, " Price", "?", " Ten"], "B": [*opening, " Hi", " Hello", "!"]}
    offers = []
    for index, (name, tokens) in enumerate(kept.items()):
        y, cached = 48 + 40 * index, tokens[:-1]
        offer = max(length for length in range(len(cached) + 1) if cached[:length] == prompt[:length])
        canvas.text(16, y + 12, f"kept {name}", align="left")
        boxes = canvas.tokens(84, y, tokens, ["blue"] * offer + ["plain"] * (len(cached) - offer) + ["faint"], width=52)
        canvas.text(boxes[-1].right[0] + 12, y + 12, f"offers {offer}", "blue", align="left")
        offers.append(offer)

    best = max(offers)
    canvas.text(16, 168, "new", align="left")
    new = canvas.tokens(84, 156, prompt, ["blue"] * best + ["orange"] * (len(prompt) - best), width=52)
    for lent, borrowed in zip(boxes[:best], new, strict=False):
        canvas.arrow(lent.bottom, borrowed.top, style="blue")
    canvas.bracket(new[0], new[best - 1], "borrowed from B", "blue")
    canvas.bracket(new[best], new[-1], "still to feed", "orange")
    canvas.legend(16, 234, blue="cached, and matches the new prompt", plain="cached, but differs")
    canvas.legend(16, 256, faint="chosen but never fed, so not cached")
    return canvas


def sharing_tensors() -> Canvas:
    """If a lender and a borrower hold one LayerCache, cropping it to 3 tokens takes 2 tokens from the lender too. If
    each has its own LayerCache, both can point into one tensor, and the lender still has all 5 tokens."""
    canvas = Canvas("Share the tensors, but not the LayerCache", height=280)
    words = ["Be", " brief", ".", " Hi", " Hello"]
    canvas.line((270, 42), (270, 264), style="faint")

    canvas.text(16, 50, "Wrong: one LayerCache for both", "red", align="left")
    only = canvas.box(86, 122, 100, 28, "LayerCache", code=True)
    for x, name in ((76, "borrower"), (196, "lender")):
        canvas.text(x, 82, name)
        canvas.arrow((x, 94), (only.centre[0] + (x - only.centre[0]) / 3, only.y))
    cropped = canvas.tokens(32, 200, words, ["blue"] * 3 + ["red"] * 2)
    canvas.bracket(cropped[0], cropped[2], "3 tokens", "blue", above=True)
    canvas.arrow((106, only.bottom[1]), (90, 170))
    canvas.text(16, 250, "The crop costs the lender 2 tokens.", "red", align="left")

    canvas.text(286, 50, "Right: a LayerCache each", "green", align="left")
    shared = canvas.tokens(290, 200, words, "blue")
    for x, name in ((340, "borrower"), (464, "lender")):
        canvas.text(x, 82, name)
        canvas.arrow((x, 94), canvas.box(x - 50, 122, 100, 28, "LayerCache", code=True).top)
    canvas.bracket(shared[0], shared[2], "3 tokens", "blue", above=True)
    canvas.arrow((340, 150), (340, 170))
    canvas.bracket(shared[0], shared[-1], "all 5 tokens", "green")
    canvas.arrow((506, 150), (506, 244), (436, 244))
    return canvas


def serving_loop() -> Canvas:
    """Four steps of the loop, with a batch size of 2. A is admitted in step 1. B is admitted in step 2, and retires in
    the same step. C takes B's place in step 3. A chosen token is fed in the next step, unless it ends a reply."""
    canvas = Canvas("Every step admits, runs one pass, chooses and retires", height=334)
    steps = [
        ("A", "A0 A1 A2 A3", "A4", ""),
        ("B", "A4 B2 B3", "A5 B4", "B"),
        ("C", "A5 C2 C3", "A6 C4", ""),
        ("", "A6 C4", "A7 C5", "A, C"),
    ]
    for x, name in ((16, "step"), (62, "admit"), (170, "forward: the pack"), (344, "choose, yield"), (470, "retire")):
        canvas.text(x, 52, name, align="left")
    for index, (admitted, pack, chosen, retired) in enumerate(steps):
        y = 76 + 58 * index
        canvas.line((16, y - 11), (524, y - 11), style="faint", weight=0.5)
        canvas.text(28, y + 12, str(index + 1), bold=True)
        canvas.text(62, y + 12, f"{admitted}, borrows 2" if admitted and index else admitted, align="left")
        fed = canvas.tokens(170, y, pack.split(), "orange", width=32)
        decoding = sum(token[0] != admitted for token in pack.split())
        for phase, boxes in (("decode", fed[:decoding]), ("prefill", fed[decoding:])):
            if boxes:
                canvas.text((boxes[0].x + boxes[-1].right[0]) / 2, y + 34, phase, "faint", size=11)
        canvas.arrow((fed[-1].right[0] + 4, y + 12), canvas.tokens(344, y, chosen.split(), "green", width=32)[0].left)
        canvas.text(470, y + 12, retired, align="left")
    canvas.legend(16, 314, orange="fed in this step", green="chosen in this step")
    return canvas


def _stream(canvas: Canvas, top: float, arrivals: list[tuple[str, str]], stops: list[str]) -> None:
    """Draw a line for each token and the text that it completes. An empty token means that the tokens have run out."""
    shown = ""
    for index, (token, text) in enumerate(arrivals):
        y = top + 29 * index
        safe = safe_to_show(text.rstrip("\ufffd"), stops) if token else text
        if token:
            canvas.tokens(16, y, [token])
        else:
            canvas.text(16, y + 12, "no more tokens", "faint", align="left")
        pieces = {"blue": shown, "green": safe[len(shown) :], "orange": text[len(safe) :]}
        styles = [style for style, piece in pieces.items() if piece]
        canvas.tokens(170, y, [pieces[style] for style in styles], styles)
        shown = safe


def streaming() -> Canvas:
    """With the stop string "day, Fri", the stream holds back "day" and then "day,", and yields them once " then" rules
    the stop string out. In the name Győr, it holds back half a character until the second half arrives."""
    canvas = Canvas("A stream holds back text until it is safe to show", height=436)
    canvas.text(16, 46, "token", "faint", align="left", size=11)
    canvas.text(170, 46, "the whole reply so far, decoded", "faint", align="left", size=11)
    canvas.text(16, 70, 'With the stop string "day, Fri"', align="left")
    tokens = [" Thursday", ",", " then", " Monday", ""]
    _stream(canvas, 86, [(token, "".join(tokens[: index + 1])) for index, token in enumerate(tokens)], ["day, Fri"])
    canvas.line((16, 240), (524, 240), style="faint")
    canvas.text(16, 260, 'With a letter that takes two tokens: the "ő" of "Győr"', align="left")
    _stream(canvas, 276, [(" Gy", " Gy"), ("\ufffd", " Gy\ufffd"), ("\ufffd", " Győ"), ("r", " Győr")], [])
    canvas.legend(16, 416, blue="shown earlier", green="yielded now", orange="held back")
    return canvas
