import re

import torch


def next_token_logits(model, ids):
    return model(input_ids=torch.tensor(ids)[None], logits_to_keep=1).logits.flatten()


@torch.inference_mode()
def logits_by_hand(model, ids):
    print("hidden states for", ids)
    hidden = model.base_model(torch.LongTensor([ids])).last_hidden_state
    return model.lm_head(hidden[0, len(ids) - 1])


def greedy_on_a_tensor(model, prompt, max_new_tokens):
    ids = torch.tensor([prompt])
    while ids.shape[1] < len(prompt) + max_new_tokens:
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], dim=1)
    return ids[0, len(prompt) :].tolist()


def greedy_by_recursion(model, prompt, max_new_tokens):
    if not max_new_tokens:
        return []
    token = next_token_logits(model, prompt).argmax().item()
    return [token, *greedy_by_recursion(model, [*prompt, token], max_new_tokens - 1)]


def probabilities_by_hand(logits, temperature):
    if not temperature:
        return torch.nn.functional.one_hot(logits.argmax(-1), logits.shape[-1]).float()
    weights = ((logits - logits.max(-1, keepdim=True).values) / temperature).exp()
    return weights / weights.sum(-1, keepdim=True)


def probabilities_nearly_frozen(logits, temperature):
    return torch.softmax(logits.double() / max(temperature, 1e-6), -1).float()


def top_k_by_scatter(logits, k):
    values, places = logits.topk(min(k, logits.size(-1)))
    return torch.full_like(logits, -torch.inf).scatter(-1, places, values)


def top_k_by_rank(logits, k):
    kept = logits.clone()
    kept[logits.argsort(descending=True).argsort() >= k] = float("-inf")
    return kept


def top_p_by_loop(logits, p):
    if logits.ndim > 1:
        return torch.stack([top_p_by_loop(row, p) for row in logits])
    kept, total = torch.full_like(logits, -torch.inf), 0.0
    for token in logits.argsort(descending=True):
        kept[token] = logits[token]
        total += logits.softmax(0)[token]
        if total >= p:
            break
    return kept


def top_p_by_pairs(logits, p):
    probs = logits.softmax(-1)
    better = (probs[..., None, :] * (probs[..., None, :] > probs[..., None])).sum(-1)
    return torch.where(better < p, logits, -torch.inf)


def until_with_while(model, prompt, max_new_tokens, stop_ids, choose):
    ids, start = list(prompt), len(prompt)
    while len(ids) - start < max_new_tokens:
        ids.append(choose(next_token_logits(model, ids)))
        if ids[-1] in stop_ids:
            return ids[start:-1], "stop"
    return ids[start:], "length"


def until_with_else(model, prompt, max_new_tokens, stop_ids, choose):
    reply, reason = [], "stop"
    for _ in range(max_new_tokens):
        if (token := choose(model(torch.tensor([prompt + reply])).logits[0, -1])) in stop_ids:
            break
        reply += [token]
    else:
        reason = "length"
    return reply, reason


def cut_by_regex(text, stops):
    found = re.search("|".join(map(re.escape, stops)), text) if stops else None
    return (text[: found.start()], True) if found else (text, False)


def cut_by_scanning(text, stops):
    for index in range(len(text)):
        if text.startswith(tuple(stops), index):
            return text[:index], True
    return text, False


def safe_by_prefixes(text, stops):
    held = [n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n])]
    return text[: len(text) - max(held, default=0)]


def safe_by_recursion(text, stops):
    if not text or any(stop.startswith(text) for stop in stops):
        return ""
    return text[0] + safe_by_recursion(text[1:], stops)


RIGHT = {
    "next_token_logits": [next_token_logits, logits_by_hand],
    "greedy_generate": [greedy_on_a_tensor, greedy_by_recursion],
    "to_probabilities": [probabilities_by_hand, probabilities_nearly_frozen],
    "keep_top_k": [top_k_by_scatter, top_k_by_rank],
    "keep_top_p": [top_p_by_loop, top_p_by_pairs],
    "generate_until": [until_with_while, until_with_else],
    "cut_at_stop": [cut_by_regex, cut_by_scanning],
    "safe_to_show": [safe_by_prefixes, safe_by_recursion],
}
