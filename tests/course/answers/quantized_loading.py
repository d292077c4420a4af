import torch
from torch.nn import functional
from transformers import BitsAndBytesConfig

from helpers.course.nf4 import NF4_LEVELS


def int8_by_step(weight):
    absmax = weight.abs().max(dim=1, keepdim=True).values
    step = absmax / 127
    return torch.round(weight / step).clamp(-127, 127).char(), absmax.squeeze(1)


def int8_by_rows(weight):
    absmax = [max(map(abs, row)) for row in weight.tolist()]
    codes = [[round(127 * w / top) for w in row] for row, top in zip(weight.tolist(), absmax, strict=True)]
    return torch.tensor(codes, dtype=torch.int8), torch.tensor(absmax)


def kl_by_kl_div(reference, logits):
    terms = functional.kl_div(logits.log_softmax(-1), reference.log_softmax(-1), reduction="none", log_target=True)
    return terms.sum(-1).mean().item()


def kl_in_double(reference, logits):
    p, q = reference.double().softmax(-1), logits.double().softmax(-1)
    return float((p * (p / q).log()).sum()) / p[..., 0].numel()


def nf4_by_distance(weight, block_size):
    blocks = weight.view(-1, block_size)
    absmax = blocks.abs().max(1).values
    distances = (blocks[..., None] - absmax[:, None, None] * NF4_LEVELS).abs()
    return distances.argmin(-1).view(-1).byte(), absmax


def nf4_by_blocks(weight, block_size):
    codes, absmax = [], []
    for block in weight.flatten().split(block_size):
        absmax.append(block.norm(torch.inf))
        codes += [int((NF4_LEVELS - value / absmax[-1]).square().argmin()) for value in block]
    return torch.tensor(codes, dtype=torch.uint8), torch.stack(absmax)


def pack_by_arithmetic(codes):
    first, second = codes.view(-1, 2).T
    return first * 16 + second


def pack_by_hex(codes):
    return torch.tensor(list(bytes.fromhex("".join(f"{code:x}" for code in codes.tolist()))), dtype=torch.uint8)


def dequantize_by_slices(packed, absmax, shape):
    codes = torch.empty(2 * len(packed), dtype=torch.long)
    codes[0::2], codes[1::2] = packed // 16, packed % 16
    return (NF4_LEVELS[codes] * absmax.repeat_interleave(len(codes) // len(absmax))).view(*shape)


def dequantize_by_byte_table(packed, absmax, shape):
    pairs = torch.cartesian_prod(NF4_LEVELS, NF4_LEVELS)
    return torch.einsum("bw,b->bw", pairs[packed.int()].view(len(absmax), -1), absmax).reshape(shape)


def bytes_from_bits(weights, block_size, double_quant):
    blocks = weights / block_size
    bits = 8 * blocks + 32 * -(-blocks // 256) if double_quant else 32 * blocks
    return int(4 * weights + bits) // 8


def bytes_by_counting(weights, block_size, double_quant):
    blocks = range(0, weights, block_size)
    return weights // 2 + (len(blocks) + 4 * len(blocks[::256]) if double_quant else 4 * len(blocks))


def config_in_one_call(quant, compute_dtype):
    return BitsAndBytesConfig(
        load_in_8bit=quant == "int8",
        load_in_4bit=quant == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=str(compute_dtype).removeprefix("torch."),
    )


def config_by_attributes(quant, compute_dtype):
    config = BitsAndBytesConfig(**{"load_in_8bit" if quant == "int8" else "load_in_4bit": True})
    if quant == "nf4":
        config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant = quant, True
        config.bnb_4bit_compute_dtype = compute_dtype
    return config


RIGHT = {
    "quantize_int8": [int8_by_step, int8_by_rows],
    "mean_kl": [kl_by_kl_div, kl_in_double],
    "quantize_nf4": [nf4_by_distance, nf4_by_blocks],
    "pack_codes": [pack_by_arithmetic, pack_by_hex],
    "dequantize_nf4": [dequantize_by_slices, dequantize_by_byte_table],
    "nf4_bytes": [bytes_from_bits, bytes_by_counting],
    "bnb_config": [config_in_one_call, config_by_attributes],
}
