// The cheap work between the products: TorchOps.rms_norm, and the MLP's gate.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "checks.h"
#include "product.h"

inline void rms_norm_row(const float* in, const float* norm_weight, int64_t size, float eps, float* out) {
  const float squares = at::vec::map_reduce_all<float>([](Vec a) { return a * a; }, std::plus<Vec>(), in, size);
  const Vec scale(1 / std::sqrt(squares / size + eps));
  at::vec::map2([=](Vec a, Vec weight) { return a * scale * weight; }, out, in, norm_weight, size);
}

// Makes a [rows, size] tensor by calling f(input row, output row) for each row of x.
template <typename F>
at::Tensor map_rows(const at::Tensor& x, int64_t size, const F& f) {
  const float* in = checked_data<float>(x, {x.size(0), x.size(1)}, "x");
  at::Tensor y = at::empty({x.size(0), size}, x.options());
  at::parallel_for(0, x.size(0), 8, [&, out = y.data_ptr<float>()](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++) f(in + row * x.size(1), out + row * size);
  });
  return y;
}

inline at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& norm_weight, float eps) {
  const int64_t size = x.size(1);
  const float* weight = checked_data<float>(norm_weight, {size}, "norm_weight");
  return map_rows(x, size, [=](const float* in, float* out) { rms_norm_row(in, weight, size, eps, out); });
}

// activation(gate) * up, where each row of x is the gate and then up.
// SiLU is gate * sigmoid(gate). The tanh form of GELU is gate * sigmoid(2 sqrt(2 / pi) (gate + 0.044715 gate^3)).
inline at::Tensor gated(const at::Tensor& x, bool gelu) {
  const int64_t size = x.size(1) / 2;
  auto activate = [=](Vec gate, Vec up) {
    const Vec logit = gelu ? Vec(1.5957691216f) * (gate + Vec(0.044715f) * gate * gate * gate) : gate;
    return gate / (Vec(1) + logit.neg().exp()) * up;
  };
  return map_rows(x, size, [=](const float* in, float* out) { at::vec::map2(activate, out, in, in + size, size); });
}
