import math
from functools import reduce

import torch
from torch.nn import functional as F


def embed(ids, table):
    return torch.stack([table[token] for token in ids.tolist()])


def embed_by_one_hot(ids, table):
    return F.one_hot(ids, len(table)).float() @ table


def one_head(queries, keys, values):
    scores = torch.einsum("qd,kd->qk", queries, keys) * queries.size(1) ** -0.5
    positions = torch.arange(len(queries))
    return torch.where(positions <= positions[:, None], scores, -1e9).softmax(1) @ values


def head_token_by_token(queries, keys, values):
    results = []
    for position, query in enumerate(queries):
        scores = keys[: position + 1] @ query / math.sqrt(len(query))
        powers = (scores - scores.max()).exp()
        results.append((powers[:, None] * values[: position + 1]).sum(0) / powers.sum())
    return torch.stack(results)


def multi_head(x, attn):
    """All heads at once, on an axis of their own."""
    linears = attn.q_proj, attn.k_proj, attn.v_proj
    q, k, v = (F.linear(x, weight).view(len(x), attn.num_heads, -1).transpose(0, 1) for weight in linears)
    scores = attn.add_positions(q) @ attn.add_positions(k).mT / math.sqrt(q.size(-1))
    scores += torch.full((len(x), len(x)), -math.inf).triu(1)
    return F.linear((scores.softmax(-1) @ v).transpose(0, 1).flatten(1), attn.o_proj)


def heads_by_slices_of_the_matrices(x, attn):
    head_dim = x.shape[1] // attn.num_heads
    total = torch.zeros_like(x)
    for start in range(0, x.shape[1], head_dim):
        own = slice(start, start + head_dim)
        queries, keys = (attn.add_positions(x @ weight[own].T) for weight in (attn.q_proj, attn.k_proj))
        total += one_head(queries, keys, x @ attn.v_proj[own].T) @ attn.o_proj[:, own].T
    return total


def rms_norm(x, weight, eps=1e-5):
    return weight * x * torch.rsqrt(x.pow(2).mean(1)[:, None] + eps)


def norm_row_by_row(x, weight, eps=1e-5):
    return torch.stack([row * weight / math.sqrt(float(row @ row) / len(row) + eps) for row in x])


def gated_mlp(x, mlp):
    return F.linear(F.silu(F.linear(x, mlp.gate_proj)) * F.linear(x, mlp.up_proj), mlp.down_proj)


def mlp_with_one_wide_matrix(x, mlp):
    gate, up = (torch.cat([mlp.gate_proj, mlp.up_proj]) @ x.T).chunk(2)
    return (mlp.down_proj @ (up * gate / (1 + torch.exp(-gate)))).T


def decoder_layer(x, layer):
    out = x.clone()
    out += multi_head(rms_norm(out, layer.input_layernorm), layer.self_attn)
    out += gated_mlp(rms_norm(out, layer.post_attention_layernorm), layer.mlp)
    return out


def layer_with_own_parts(x, layer):
    gathered = heads_by_slices_of_the_matrices(norm_row_by_row(x, layer.input_layernorm), layer.self_attn)
    worked_out = mlp_with_one_wide_matrix(norm_row_by_row(x + gathered, layer.post_attention_layernorm), layer.mlp)
    return x + (gathered + worked_out)


def forward_by_reduce(ids, weights):
    x = reduce(decoder_layer, weights.layers, embed(ids, weights.embed_tokens))
    return F.linear(rms_norm(x, weights.norm), weights.lm_head)


def forward_with_own_parts(ids, weights):
    x = weights.embed_tokens.index_select(0, ids)
    for index in range(len(weights.layers)):
        x = layer_with_own_parts(x, weights.layers[index])
    return torch.einsum("sd,vd->sv", norm_row_by_row(x, weights.norm), weights.lm_head)


RIGHT = {
    "embed": [embed, embed_by_one_hot],
    "one_head": [one_head, head_token_by_token],
    "multi_head": [multi_head, heads_by_slices_of_the_matrices],
    "rms_norm": [rms_norm, norm_row_by_row],
    "gated_mlp": [gated_mlp, mlp_with_one_wide_matrix],
    "decoder_layer": [decoder_layer, layer_with_own_parts],
    "forward_pass": [forward_by_reduce, forward_with_own_parts],
}
