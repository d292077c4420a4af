// Layer.forward as one call. `fused.py` says why, and passes the arguments.
#pragma once

#include <ATen/core/List.h>

#include "attention.h"
#include "elementwise.h"
#include "linear.h"

enum LinearIndex { QKV, OUT, GATE_UP, DOWN, NUM_LINEARS };
enum NormIndex { ATTENTION_NORM, Q_NORM, K_NORM, ATTENTION_OUT_NORM, MLP_NORM, MLP_OUT_NORM, NUM_NORMS };

// `linears` holds the weight, scales and bias of each linear layer in turn.
inline at::Tensor layer(const at::Tensor& x, const c10::List<OptionalTensor>& linears, at::IntArrayRef outputs,
                        const c10::List<OptionalTensor>& norms, double eps, bool gelu, const OptionalTensor& cos,
                        const OptionalTensor& sin, const at::Tensor& pool, const at::Tensor& positions,
                        const at::Tensor& slots, const at::Tensor& sequences, const at::Tensor& tables, int64_t window,
                        double scale, int64_t direct_rows) {
  TORCH_CHECK(linears.size() == 3 * NUM_LINEARS && outputs.size() == NUM_LINEARS && norms.size() == NUM_NORMS,
              "a layer has four linear layers of three tensors each, and six norms");
  const int64_t head_dim = pool.size(3), num_pairs = cos ? cos->size(1) : 0;
  TORCH_CHECK(cos.has_value() == sin.has_value() && 2 * num_pairs <= head_dim, "cos and sin must fit the heads");

  auto project = [&](LinearIndex index, const at::Tensor& in, const OptionalTensor& residual = {}) {
    const OptionalTensor weight = linears[3 * index], scales = linears[3 * index + 1], bias = linears[3 * index + 2];
    return linear_plus(residual, in, weight.value(), scales, bias, outputs[index], direct_rows);
  };
  auto norm = [&](NormIndex index, const at::Tensor& in) { return rms_norm(in, norms.get(index).value(), eps); };
  // The product adds the residual itself, unless a norm comes between the two.
  auto add_branch = [&](const at::Tensor& residual, LinearIndex index, const at::Tensor& in, NormIndex out_norm) {
    return norms.get(out_norm) ? norm(out_norm, project(index, in)).add_(residual) : project(index, in, residual);
  };
  auto transform = [&](NormIndex index) {
    return HeadTransform{checked_data<float>(norms.get(index), {head_dim}, "norm_weight"),
                         checked_data<float>(cos, {x.size(0), num_pairs}, "cos"),
                         checked_data<float>(sin, {x.size(0), num_pairs}, "sin"), num_pairs, static_cast<float>(eps)};
  };

  const at::Tensor qkv = project(QKV, norm(ATTENTION_NORM, x));
  const at::Tensor mixed = transform_and_attend(transform(Q_NORM), transform(K_NORM), qkv, pool, positions, slots,
                                                sequences, tables, window, scale);
  const at::Tensor attended = add_branch(x, OUT, mixed, ATTENTION_OUT_NORM);
  const at::Tensor hidden = gated(project(GATE_UP, norm(MLP_NORM, attended)), gelu);
  return add_branch(attended, DOWN, hidden, MLP_OUT_NORM);
}
