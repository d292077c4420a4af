"""What the doctor says about a GGUF file, and how much error its types explain."""

import math
from collections import Counter

from helpers.doctor.report import Finding
from helpers.loading.gguf.file import FLOAT_TYPES, GgufFile
from helpers.loading.gguf.header import Entry
from helpers.quant.gguf.tensors import PACKED_BITS
from helpers.quant.tracing import TOLERANCE

FEW_BITS = 3
"""With fewer bits for each weight, rounding alone can exceed the usual tolerance."""


def describe_gguf(file: GgufFile) -> Finding:
    matrices = _matrices(file)
    counts = Counter(entry.type_name for entry in matrices)
    types = ", ".join(f"{count} in {name}" for name, count in counts.most_common())
    message = (
        f"The {file.architecture} architecture, at {_bits_per_weight(matrices):.1f} bits a weight. Matrices: {types}"
    )
    if unpacked := sorted(counts.keys() - {*FLOAT_TYPES, *PACKED_BITS}):
        cure = "pass quant='w4' or 'w8a8' with it, or use a file in Q4_0 or Q8_0"
        return Finding("note", "GGUF", f"{message}. fast=True dequantizes {', '.join(unpacked)} to 16 bits; {cure}.")
    return Finding("ok", "GGUF", message)


def gguf_tolerance(file: GgufFile) -> float:
    has_few_bits = any(_bits_per_weight([entry]) < FEW_BITS for entry in _matrices(file))
    return 2 * TOLERANCE if has_few_bits else TOLERANCE


def _matrices(file: GgufFile) -> list[Entry]:
    return [entry for entry in file.entries.values() if len(entry.shape) > 1]


def _bits_per_weight(entries: list[Entry]) -> float:
    return 8 * sum(entry.num_bytes for entry in entries) / sum(math.prod(entry.shape) for entry in entries)
