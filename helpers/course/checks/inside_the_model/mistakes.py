"""Lesson 03b's wrong answers, by exercise. Each docstring is shown to the learner who makes that mistake."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from helpers.course.checking import Mistakes
from helpers.course.checks.inside_the_model.reference import (
    decoder_layer,
    embed,
    forward_pass,
    gated_mlp,
    multi_head,
    one_head,
    rms_norm,
)
from helpers.course.plain_llama import EPS, AttentionWeights, LayerWeights, MLPWeights, ModelWeights, split_into_heads

# embed

for_embed = Mistakes()


@for_embed("positions for ids")
def _by_position(ids: Tensor, table: Tensor) -> Tensor:
    """Your result is the table's first rows, whatever the ids are. A token's id chooses its row, and its position in
    the text does not. Every text of the same length would look the same to the model."""
    return table[: len(ids)]


@for_embed("ids counted from 1")
def _one_based(ids: Tensor, table: Tensor) -> Tensor:
    """Each token gets the row before its own. Ids count from 0, as rows do. The model would read every token as the
    token that comes before it in the vocabulary."""
    return table[ids - 1]


@for_embed("rows in the table's order")
def _selected(ids: Tensor, table: Tensor) -> Tensor:
    """You keep the right rows, but in the table's order, and each row only once. The model would read the text with
    its tokens sorted and its repeats removed. The result needs one row for each id, in the order of `ids`."""
    return table[ids.unique()]


# one_head

for_one_head = Mistakes()


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    return queries @ keys.T / math.sqrt(queries.shape[-1])


@for_one_head("scores not scaled")
def _unscaled(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The scores are not divided by the square root of head_dim. SmolLM2's scores would be 8 times too large, and
    softmax would give nearly all of the weight to one token."""
    return one_head(queries * math.sqrt(queries.shape[-1]), keys, values)


@for_one_head("later tokens not hidden")
def _sees_ahead(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Every token takes from every other token, including those that come after it. The model never saw a later token
    in training, so its layers would get hidden states that they can't use."""
    return _scores(queries, keys).softmax(dim=-1) @ values


@for_one_head("zero for minus infinity")
def _zero_scores(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The scores of later tokens become 0. That is an ordinary score, so softmax still gives those tokens some weight.
    Only a score of minus infinity becomes a weight of 0."""
    return _scores(queries, keys).tril().softmax(dim=-1) @ values


@for_one_head("hidden after softmax")
def _hidden_late(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The weights of later tokens become 0 after softmax has given them a share. The remaining weights add up to less
    than 1, and still depend on the later tokens. Hide the scores first, and then take softmax."""
    return _scores(queries, keys).softmax(dim=-1).tril() @ values


@for_one_head("softmax down the columns")
def _by_column(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each key's weights add up to 1, over all of the queries. It is each query's weights that must add up to 1, over
    the keys. Otherwise a token's result is not an average of values, and it depends on later tokens."""
    is_later = torch.ones(len(keys), len(keys), dtype=torch.bool).triu(diagonal=1)
    return _scores(queries, keys).masked_fill(is_later, -math.inf).softmax(dim=0) @ values


# multi_head

for_multi_head = Mistakes()


@for_multi_head("positions not added")
def _unmarked(x: Tensor, attn: AttentionWeights) -> Tensor:
    """Your result is what the heads give when their queries and keys have not been through `attn.add_positions`. The
    real model was trained with those marks, so your logits would differ from its logits. The function returns a new
    tensor: use what it returns."""
    return multi_head(x, replace(attn, frequencies=torch.zeros_like(attn.frequencies)))


@for_multi_head("values marked too")
def _values_marked(x: Tensor, attn: AttentionWeights) -> Tensor:
    """The values go through `attn.add_positions` too. Only the queries and keys do. The real model's `o_proj` was
    trained on unmarked values, and would misread yours."""
    results = [one_head(q, k, attn.add_positions(v)) for q, k, v in split_into_heads(x, attn)]
    return torch.cat(results, dim=-1) @ attn.o_proj.T


@for_multi_head("tokens split among the heads")
def _reshaped(x: Tensor, attn: AttentionWeights) -> Tensor:
    """Your heads get the numbers as a reshape straight to [head, seq, head_dim] deals them out, so head 0 gets all of
    the first tokens' numbers and none of the last tokens'. Each head needs its own columns of every token's row."""
    linears = attn.q_proj, attn.k_proj, attn.v_proj
    queries, keys, values = ((x @ weight.T).reshape(attn.num_heads, len(x), -1) for weight in linears)
    heads = zip(attn.add_positions(queries), attn.add_positions(keys), values, strict=True)
    return torch.cat([one_head(*head) for head in heads], dim=-1) @ attn.o_proj.T


@for_multi_head("o_proj left out")
def _unmixed(x: Tensor, attn: AttentionWeights) -> Tensor:
    """Your result is the heads' results side by side, without `o_proj`. The shape is right, but each head could change
    only its own columns of the hidden state, and the next layers would misread them."""
    return multi_head(x, replace(attn, o_proj=torch.eye(len(attn.o_proj))))


@for_multi_head("matrices not transposed")
def _untransposed(x: Tensor, attn: AttentionWeights) -> Tensor:
    """Your linear layers take dot products with the columns of each matrix, and should take them with its rows. These
    matrices are square, so torch raises no error. A linear layer is `x @ weight.T`."""
    flipped = replace(attn, q_proj=attn.q_proj.T, k_proj=attn.k_proj.T, v_proj=attn.v_proj.T, o_proj=attn.o_proj.T)
    return multi_head(x, flipped)


# rms_norm

for_rms_norm = Mistakes()


@for_rms_norm("one size for the whole text")
def _whole_text(x: Tensor, weight: Tensor, eps: float = EPS) -> Tensor:
    """You divide every token by one root mean square, taken over the whole text. Each token needs its own. A real
    model's first token has far larger numbers than the others, and would shrink them all to nearly 0."""
    return x / torch.sqrt(x.square().mean() + eps) * weight


@for_rms_norm("sum for mean")
def _unit_length(x: Tensor, weight: Tensor, eps: float = EPS) -> Tensor:
    """You divide by the root of the sum of the squares, and need the root of their mean. With SmolLM2's 576 numbers to
    a token, every result would be 24 times too small."""
    return x / torch.sqrt(x.square().sum(dim=-1, keepdim=True) + eps) * weight


@for_rms_norm("mean subtracted")
def _centred(x: Tensor, weight: Tensor, eps: float = EPS) -> Tensor:
    """You subtract each vector's mean first. That is layer norm, which GPT-2 uses. RMS norm only rescales a vector, and
    a model that was trained with one norm gives different logits with the other."""
    return rms_norm(x - x.mean(dim=-1, keepdim=True), weight, eps)


@for_rms_norm("eps left out")
def _no_eps(x: Tensor, weight: Tensor, eps: float = EPS) -> Tensor:
    """You don't add `eps` to the mean of the squares. A row of zeros then gives 0 / 0, which is NaN, and attention
    would spread that NaN to the other tokens."""
    return rms_norm(x, weight, 0.0)


@for_rms_norm("eps outside the root")
def _eps_outside(x: Tensor, weight: Tensor, eps: float = EPS) -> Tensor:
    """You add `eps` after taking the square root, and it belongs under the root. The two differ most for small vectors,
    such as the embeddings that the first layer reads, so your logits would be slightly off."""
    return x / (x.square().mean(dim=-1, keepdim=True).sqrt() + eps) * weight


# gated_mlp

for_gated_mlp = Mistakes()


def _mlp_with(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, mlp: MLPWeights) -> Tensor:
    """The MLP, with `combine(gate, up)` in place of SiLU and the product."""
    return combine(x @ mlp.gate_proj.T, x @ mlp.up_proj.T) @ mlp.down_proj.T


@for_gated_mlp("SiLU left out")
def _no_silu(x: Tensor, mlp: MLPWeights) -> Tensor:
    """The gate's numbers do not go through SiLU. A very negative gate should block its number. Yours makes that number
    large, and reverses its sign."""
    return _mlp_with(torch.mul, x, mlp)


@for_gated_mlp("SiLU on the wrong branch")
def _swapped(x: Tensor, mlp: MLPWeights) -> Tensor:
    """SiLU is applied to the result of `up_proj`, and belongs on the result of `gate_proj`. The two matrices have the
    same shape, so torch raises no error, but they were trained for different jobs."""
    return gated_mlp(x, replace(mlp, gate_proj=mlp.up_proj, up_proj=mlp.gate_proj))


@for_gated_mlp("SiLU after the product")
def _silu_last(x: Tensor, mlp: MLPWeights) -> Tensor:
    """SiLU is applied to the product of the two branches, and belongs on the gate alone. An open gate should let a
    negative number through, and yours blocks it."""
    return _mlp_with(lambda gate, up: F.silu(gate * up), x, mlp)


@for_gated_mlp("sigmoid for SiLU")
def _sigmoid(x: Tensor, mlp: MLPWeights) -> Tensor:
    """Your gate is sigmoid(z), which never exceeds 1. SiLU is z times sigmoid(z), so a wide-open gate also makes its
    number larger. The model was trained to rely on that."""
    return _mlp_with(lambda gate, up: gate.sigmoid() * up, x, mlp)


@for_gated_mlp("branches added")
def _added(x: Tensor, mlp: MLPWeights) -> Tensor:
    """The gate is added to the result of `up_proj`, and should multiply it. A gate of 0 blocks a number only in a
    product."""
    return _mlp_with(lambda gate, up: F.silu(gate) + up, x, mlp)


# decoder_layer

for_decoder_layer = Mistakes()


@for_decoder_layer("no residuals")
def _replaced(x: Tensor, layer: LayerWeights) -> Tensor:
    """Each block's result replaces the hidden states, and should be added to them. All that the earlier layers had
    worked out would be lost, and the model would write nonsense."""
    x = multi_head(rms_norm(x, layer.input_layernorm), layer.self_attn)
    return gated_mlp(rms_norm(x, layer.post_attention_layernorm), layer.mlp)


@for_decoder_layer("added to the normalised copy")
def _norm_kept(x: Tensor, layer: LayerWeights) -> Tensor:
    """Each block's result is added to the normalised hidden states. The norm only prepares a copy for the block to
    read. Add the result to the hidden states as they were before the norm, or every layer will rescale them."""
    x = rms_norm(x, layer.input_layernorm)
    x = rms_norm(x + multi_head(x, layer.self_attn), layer.post_attention_layernorm)
    return x + gated_mlp(x, layer.mlp)


@for_decoder_layer("the MLP reads the layer's input")
def _parallel(x: Tensor, layer: LayerWeights) -> Tensor:
    """Your MLP reads the hidden states from before attention, so it can't use what attention has just gathered. Falcon
    is built in that way, but Llama is not. The MLP reads the hidden states after attention's result is added."""
    gathered = multi_head(rms_norm(x, layer.input_layernorm), layer.self_attn)
    return x + gathered + gated_mlp(rms_norm(x, layer.post_attention_layernorm), layer.mlp)


@for_decoder_layer("second residual from the layer's input")
def _stale_residual(x: Tensor, layer: LayerWeights) -> Tensor:
    """The MLP's result is added to the layer's input, so attention's result is missing from what you return. Later
    layers would not get what attention gathered. The returned hidden states hold the input and both results."""
    return decoder_layer(x, layer) - multi_head(rms_norm(x, layer.input_layernorm), layer.self_attn)


@for_decoder_layer("one norm weight used twice")
def _same_norm(x: Tensor, layer: LayerWeights) -> Tensor:
    """Both norms use `input_layernorm`. The norm before the MLP has a weight of its own, `post_attention_layernorm`,
    and the MLP was trained on numbers that were scaled by that weight."""
    return decoder_layer(x, replace(layer, post_attention_layernorm=layer.input_layernorm))


# forward_pass

for_forward_pass = Mistakes()


def _logits(x: Tensor, weights: ModelWeights) -> Tensor:
    return rms_norm(x, weights.norm) @ weights.lm_head.T


@for_forward_pass("final norm left out")
def _no_final_norm(ids: Tensor, weights: ModelWeights) -> Tensor:
    """The last layer's hidden states go straight to the output head, without the final norm. Hidden states grow from
    layer to layer, so a real model's logits would be far too large."""
    x = embed(ids, weights.embed_tokens)
    for layer in weights.layers:
        x = decoder_layer(x, layer)
    return x @ weights.lm_head.T


@for_forward_pass("probabilities for logits")
def _softmaxed(ids: Tensor, weights: ModelWeights) -> Tensor:
    """You return probabilities, and a model returns logits. The code that samples a token takes softmax itself, and a
    second softmax would make all tokens almost equally likely."""
    return forward_pass(ids, weights).softmax(dim=-1)


@for_forward_pass("embedding as the output head")
def _tied(ids: Tensor, weights: ModelWeights) -> Tensor:
    """Your logits come from `embed_tokens`, and should come from `lm_head`. In SmolLM2 the two hold the same numbers,
    but in Llama-3.1-8B they differ, and that model would write nonsense."""
    return forward_pass(ids, replace(weights, lm_head=weights.embed_tokens))


@for_forward_pass("residual added twice")
def _added_again(ids: Tensor, weights: ModelWeights) -> Tensor:
    """You add each layer's result to the hidden states. `decoder_layer` has already made that addition, so the hidden
    states would double in every layer, and the later layers would hardly count."""
    x = embed(ids, weights.embed_tokens)
    for layer in weights.layers:
        x = x + decoder_layer(x, layer)
    return _logits(x, weights)


@for_forward_pass("layers not chained")
def _unchained(ids: Tensor, weights: ModelWeights) -> Tensor:
    """Your result is that of the last layer alone, run on the embeddings. Each layer must read the hidden states that
    the layer before it returned, or 29 of SmolLM2's 30 layers would have no effect."""
    return forward_pass(ids, replace(weights, layers=weights.layers[-1:]))
