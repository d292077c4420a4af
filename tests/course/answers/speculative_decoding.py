from itertools import takewhile

import torch


def lookup_forwards(tokens, match_length, most):
    draft = []
    for start in range(len(tokens) - match_length):
        if tokens[start : start + match_length] == tokens[-match_length:]:
            draft = tokens[start + match_length :]
    return draft[:most]


def lookup_in_a_string(tokens, match_length, most):
    text = "".join(map(chr, tokens))
    start = text[:-1].rfind(text[-match_length:])
    return [] if start < 0 else tokens[start + match_length :][:most]


def verify_greedy(draft, best):
    settled = []
    for guess, token in zip([*draft, None], best, strict=True):
        settled.append(token)
        if guess != token:
            return settled


def verify_by_cumprod(draft, best):
    agreed = int((torch.tensor(draft) == torch.tensor(best[:-1])).cumprod(0).sum())
    return [*draft[:agreed], best[agreed]]


def speculate(model, tokens, draft):
    new = (tokens + draft)[len(model.ids) :]
    best = [int(row.argmax()) for row in model.feed(new, last=len(new))]
    settled = verify_greedy(draft, best[-len(draft) - 1 :])
    model.crop(len(tokens + settled[:-1]))
    return settled


def speculate_cropping_if_needed(model, tokens, draft):
    logits = model.feed([*tokens[len(model.ids) :], *draft], len(draft) + 1)
    logits -= logits.amax(-1, keepdim=True)
    settled = verify_greedy(draft, logits.argmax(1).tolist())
    if rejected := len(draft) + 1 - len(settled):
        model.crop(len(model.ids) - rejected)
    return settled


def generate_and_cut(model, prompt, max_new_tokens, stop_ids, propose):
    tokens = list(prompt)
    while len(tokens) - len(prompt) < max_new_tokens and not stop_ids & set(tokens[len(prompt) :]):
        tokens += speculate(model, tokens, propose(tokens))
    return list(takewhile(lambda token: token not in stop_ids, tokens[len(prompt) :]))[:max_new_tokens]


def generate_with_trimmed_drafts(model, prompt, max_new_tokens, stop_ids, propose):
    reply = []
    while room := max_new_tokens - len(reply):
        for token in speculate(model, prompt + reply, propose(prompt + reply)[: room - 1]):
            if token in stop_ids:
                return reply
            reply.append(token)
    return reply


def acceptance_probability(target, drafted, token):
    return 1.0 if target[token] >= drafted[token] else target[token].item() / drafted[token].item()


def acceptance_by_minimum(target, drafted, token):
    return (torch.minimum(target, drafted) / drafted)[token].item()


def leftover(target, drafted):
    if torch.allclose(target, drafted):
        return target.clone()
    return torch.nn.functional.normalize(torch.relu(target - drafted), p=1, dim=0)


def leftover_by_overlap(target, drafted):
    served = torch.minimum(target, drafted)
    rejected = 1 - served.sum()
    return target if rejected < 1e-6 else (target - served) / rejected


def sampled_by_counting(draft, drafted, target, dice, draw):
    count = 0
    while count < len(draft) and dice[count] * drafted[count, draft[count]] < target[count, draft[count]]:
        count += 1
    return [*draft[:count], draw(target[count] if count == len(draft) else leftover(target[count], drafted[count]))]


def sampled_by_recursion(draft, drafted, target, dice, draw):
    if not draft:
        return [draw(target[0])]
    if dice[0] < acceptance_probability(target[0], drafted[0], draft[0]):
        return draft[:1] + sampled_by_recursion(draft[1:], drafted[1:], target[1:], dice[1:], draw)
    return [draw(leftover(target[0], drafted[0]))]


RIGHT = {
    "prompt_lookup": [lookup_forwards, lookup_in_a_string],
    "verify_greedy": [verify_greedy, verify_by_cumprod],
    "speculate": [speculate, speculate_cropping_if_needed],
    "generate_with_drafts": [generate_and_cut, generate_with_trimmed_drafts],
    "acceptance_probability": [acceptance_probability, acceptance_by_minimum],
    "leftover": [leftover, leftover_by_overlap],
    "verify_sampled": [sampled_by_counting, sampled_by_recursion],
}
