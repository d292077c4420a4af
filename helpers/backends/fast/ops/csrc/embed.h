// Linear.rows: some rows of a matrix in fp32, for the formats that an embedding table can have.
#pragma once

#include <ATen/ops/empty.h>

#include "matrix.h"

inline float weight_of(const Matrix& matrix, int64_t output, int64_t input) {
  const int64_t panel = output / PANEL, lane = output % PANEL;
  const int64_t index = (panel * matrix.inputs + input) * PANEL + lane;
  auto scale = [&] { return float(matrix.scales[(panel * matrix.num_groups() + input / GROUP) * PANEL + lane]); };
  switch (matrix.dtype) {
    case at::kFloat: return static_cast<const float*>(matrix.weight)[index];
    case at::kBFloat16: return static_cast<const at::BFloat16*>(matrix.weight)[index];
    case at::kHalf: return static_cast<const at::Half*>(matrix.weight)[index];
    case at::kChar: return static_cast<const int8_t*>(matrix.weight)[index] * scale();
    default:
      TORCH_CHECK(matrix.rounds_activations(), "an embedding table can't be in this format");
      const int64_t bit = input * matrix.bits, word = (panel * matrix.num_words() + bit / 32) * PANEL + lane;
      const int field = static_cast<const uint32_t*>(matrix.weight)[word] >> bit % 32 & ((1 << matrix.bits) - 1);
      return (field - (1 << (matrix.bits - 1))) * scale();
  }
}

inline at::Tensor embed(const at::Tensor& tokens, const OptionalTensors& tensors, at::IntArrayRef sizes, int64_t dim) {
  const Matrix matrix = checked_matrix(tensors, sizes, dim);
  const int64_t* rows = checked_indices(tokens, {tokens.size(0)}, matrix.outputs, "tokens");
  const at::Tensor vectors = at::empty({tokens.size(0), dim}, at::kFloat);
  at::parallel_for(0, tokens.size(0), 4, [&, out = vectors.data_ptr<float>()](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; token++)
      for (int64_t input = 0; input < dim; input++) out[token * dim + input] = weight_of(matrix, rows[token], input);
  });
  return vectors;
}
