// Model.run_layers as one call. `fused.py` says why, and passes the arguments.
#pragma once

#include <torch/custom_class.h>

#include "layer.h"

using Tensors = std::vector<at::Tensor>;

// torch finds a class by its C++ name, and a package's build may be loaded beside this one.
inline namespace NAMESPACE {

// A model's layers. Passing and checking their hundreds of tensors takes 0.3 ms, so a model does that only once.
struct Layers : torch::CustomClassHolder {
  std::vector<OptionalTensor> tensors;  // They keep the weights alive.
  std::vector<Layer> layers;
  float eps, attention_scale;
  bool gelu;
  int64_t widest = 0;

  Layers(const OptionalTensors& list, const std::vector<int64_t>& sizes, double eps, bool gelu, double scale)
      : tensors(list.vec()), eps(eps), attention_scale(scale), gelu(gelu) {
    const size_t count = tensors.size() / TENSORS_PER_LAYER;
    TORCH_CHECK(tensors.size() == count * TENSORS_PER_LAYER && sizes.size() == count * SIZES_PER_LAYER,
                "each layer needs its tensors and its sizes");
    for (size_t index = 0; index < count; index++) {
      layers.emplace_back(&tensors[index * TENSORS_PER_LAYER], &sizes[index * SIZES_PER_LAYER]);
      widest = std::max(widest, layers.back().widest());
    }
  }

  HeadTransform rope_of(const Layer& layer, const Step& step, at::TensorList cos, at::TensorList sin) const {
    HeadTransform rope{.eps = eps};
    if (layer.rope < 0) return rope;
    rope.num_pairs = cos.at(layer.rope).size(1);
    TORCH_CHECK(2 * rope.num_pairs <= step.head_dim, "cos and sin must fit the heads");
    rope.cos = checked_data<float>(cos.at(layer.rope), {step.tokens, rope.num_pairs}, "cos");
    rope.sin = checked_data<float>(sin.at(layer.rope), {step.tokens, rope.num_pairs}, "sin");
    return rope;
  }

  at::Tensor run(const at::Tensor& x, const Tensors& cos, const Tensors& sin, const Tensors& pools,
                 const at::Tensor& positions, const at::Tensor& slots, const at::Tensor& sequences,
                 const at::Tensor& tables, int64_t direct_rows) {
    TORCH_CHECK(!pools.empty() && pools.size() == layers.size(), "each layer needs a pool");
    const Step step(pools[0], positions, slots, sequences, tables);
    std::vector<std::pair<HeadTransform, float*>> checked;
    for (size_t index = 0; index < layers.size(); index++) {
      const Layer& layer = layers[index];
      check_tensor(x, {step.tokens, layer.dim}, at::kFloat, "x");
      TORCH_CHECK(layer.head_dim == step.head_dim && layer.heads == step.count_heads(layer.qkv.outputs),
                  "the pool does not fit the layer");
      checked.emplace_back(rope_of(layer, step, cos, sin), step.checked_pool(pools[index]));
    }

    const at::Tensor stream = x.clone(), buffers = at::empty({2, step.tokens * widest}, x.options());
    float* buffer = buffers.data_ptr<float>();
    const LayerRunner runner{step, x.size(1), direct_rows, eps, attention_scale, gelu,
                             stream.data_ptr<float>(), buffer, buffer + buffers.size(1)};
    for (size_t index = 0; index < layers.size(); index++)
      runner.run(layers[index], checked[index].first, checked[index].second);
    return stream;
  }
};

}  // namespace NAMESPACE

// For an exported step, which can pass only tensors and numbers.
inline at::Tensor layers(const OptionalTensors& tensors, at::IntArrayRef sizes, double eps, bool gelu, double scale,
                         const at::Tensor& x, at::TensorList cos, at::TensorList sin, at::TensorList pools,
                         const at::Tensor& positions, const at::Tensor& slots, const at::Tensor& sequences,
                         const at::Tensor& tables, int64_t direct_rows) {
  Layers checked(tensors, sizes.vec(), eps, gelu, scale);
  return checked.run(x, cos.vec(), sin.vec(), pools.vec(), positions, slots, sequences, tables, direct_rows);
}
