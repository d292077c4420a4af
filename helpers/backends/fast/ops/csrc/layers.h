// Model.run_layers as one call. `fused.py` says why, and passes the arguments.
#pragma once

#include "attention.h"
#include "elementwise.h"
#include "linear.h"

enum LinearIndex { QKV, OUT, GATE_UP, DOWN, NUM_LINEARS };
enum NormIndex { ATTENTION_NORM, Q_NORM, K_NORM, ATTENTION_OUT_NORM, MLP_NORM, MLP_OUT_NORM, NUM_NORMS };

// A layer's tensors are those of its matrices, and then its norms. Its sizes are those of its matrices, its window,
// and the index of its cosines and sines, which is -1 if the layer has no RoPE.
constexpr int TENSORS_PER_LAYER = NUM_LINEARS * NUM_MATRIX_TENSORS + NUM_NORMS;
constexpr int SIZES_PER_LAYER = NUM_LINEARS * NUM_MATRIX_SIZES + 2;

struct Layer {
  Matrix qkv, out, gate_up, down;
  const float* norms[NUM_NORMS];
  int64_t heads, window, rope;

  Layer(const OptionalTensor* tensors, const int64_t* sizes, const Step& step, int64_t dim) {
    auto matrix = [&](LinearIndex index, int64_t inputs) {
      return checked_matrix(tensors + index * NUM_MATRIX_TENSORS, sizes + index * NUM_MATRIX_SIZES, inputs);
    };
    qkv = matrix(QKV, dim);
    heads = step.count_heads(qkv.outputs);
    out = matrix(OUT, heads * step.head_dim);
    gate_up = matrix(GATE_UP, dim);
    down = matrix(DOWN, gate_up.outputs / 2);
    for (int index = 0; index < NUM_NORMS; index++) {
      const int64_t size = index == Q_NORM || index == K_NORM ? step.head_dim : dim;
      norms[index] = checked_data<float>(tensors[NUM_LINEARS * NUM_MATRIX_TENSORS + index], {size}, "norm_weight");
    }
    TORCH_CHECK(out.outputs == dim && down.outputs == dim && norms[ATTENTION_NORM] && norms[MLP_NORM],
                "each block needs a norm, and must return as many numbers as it takes");
    window = sizes[SIZES_PER_LAYER - 2];
    rope = sizes[SIZES_PER_LAYER - 1];
  }

  int64_t widest() const { return std::max({qkv.inputs, qkv.outputs, gate_up.outputs}); }
};

// Runs layers on the residual stream `x`, in place. Each op reads one of the two buffers, and writes the other.
struct LayerRunner {
  const Step& step;
  int64_t dim, direct_rows;
  float eps, attention_scale;
  bool gelu;
  float *x, *product_in, *product_out;

  void norm_and_multiply(const float* norm_weight, const Matrix& matrix) const {
    for_each_row(step.tokens, [&](int64_t row) {
      rms_norm_row(x + row * dim, norm_weight, dim, eps, product_in + row * dim);
    });
    multiply(matrix, step.tokens, product_in, nullptr, product_out, direct_rows);
  }

  // The product adds to the residual stream itself, unless a norm comes between the two.
  void multiply_and_add(const Matrix& matrix, const float* norm_weight) const {
    if (!norm_weight) return multiply(matrix, step.tokens, product_in, x, x, direct_rows);
    multiply(matrix, step.tokens, product_in, nullptr, product_out, direct_rows);
    for_each_row(step.tokens, [&](int64_t row) {
      float* update = product_out + row * dim;
      rms_norm_row(update, norm_weight, dim, eps, update);
      at::vec::map2(std::plus<Vec>(), x + row * dim, x + row * dim, update, dim);
    });
  }

  void run(const Layer& layer, const HeadTransform& rope, float* pool) const {
    HeadTransform for_queries = rope, for_keys = rope;
    for_queries.norm_weight = layer.norms[Q_NORM];
    for_keys.norm_weight = layer.norms[K_NORM];

    norm_and_multiply(layer.norms[ATTENTION_NORM], layer.qkv);
    transform_and_attend(for_queries, for_keys, step, product_out, layer.heads, pool, layer.window, attention_scale,
                         product_in);
    multiply_and_add(layer.out, layer.norms[ATTENTION_OUT_NORM]);

    norm_and_multiply(layer.norms[MLP_NORM], layer.gate_up);
    const int64_t mlp_dim = layer.down.inputs;
    for_each_row(step.tokens, [&](int64_t row) {
      gate_row(product_out + row * layer.gate_up.outputs, mlp_dim, gelu, product_in + row * mlp_dim);
    });
    multiply_and_add(layer.down, layer.norms[MLP_OUT_NORM]);
  }
};

inline at::Tensor layers(const at::Tensor& x, const OptionalTensors& list, at::IntArrayRef sizes, double eps,
                         bool gelu, double scale, at::TensorList cos, at::TensorList sin, at::TensorList pools,
                         const at::Tensor& positions, const at::Tensor& slots, const at::Tensor& sequences,
                         const at::Tensor& tables, int64_t direct_rows) {
  const std::vector<OptionalTensor> tensors = list.vec();
  const size_t count = pools.size();
  TORCH_CHECK(count > 0 && tensors.size() == count * TENSORS_PER_LAYER && sizes.size() == count * SIZES_PER_LAYER,
              "each layer needs its tensors, its sizes and a pool");
  const Step step(pools[0], positions, slots, sequences, tables);
  const int64_t dim = x.size(1);
  check_tensor(x, {step.tokens, dim}, at::kFloat, "x");

  auto rope_of = [&](const Layer& layer) {
    HeadTransform rope{.eps = static_cast<float>(eps)};
    if (layer.rope < 0) return rope;
    rope.num_pairs = cos.at(layer.rope).size(1);
    TORCH_CHECK(2 * rope.num_pairs <= step.head_dim, "cos and sin must fit the heads");
    rope.cos = checked_data<float>(cos.at(layer.rope), {step.tokens, rope.num_pairs}, "cos");
    rope.sin = checked_data<float>(sin.at(layer.rope), {step.tokens, rope.num_pairs}, "sin");
    return rope;
  };

  // Check every layer before any runs, while the code that checks is in the processor's cache.
  std::vector<std::tuple<Layer, HeadTransform, float*>> checked;
  int64_t widest = 0;
  for (size_t index = 0; index < count; index++) {
    const Layer layer(&tensors[index * TENSORS_PER_LAYER], &sizes[index * SIZES_PER_LAYER], step, dim);
    checked.emplace_back(layer, rope_of(layer), step.checked_pool(pools[index]));
    widest = std::max(widest, layer.widest());
  }

  const at::Tensor stream = x.clone(), buffers = at::empty({2, step.tokens * widest}, x.options());
  float* buffer = buffers.data_ptr<float>();
  const LayerRunner runner{step, dim, direct_rows, static_cast<float>(eps), static_cast<float>(scale), gelu,
                           stream.data_ptr<float>(), buffer, buffer + buffers.size(1)};
  for (const auto& [layer, rope, pool] : checked) runner.run(layer, rope, pool);
  return stream;
}
