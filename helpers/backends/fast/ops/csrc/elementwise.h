// The cheap work between the products: TorchOps.rms_norm, and the MLP's gate.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "checks.h"
#include "product.h"

template <typename F>
void for_each_row(int64_t rows, const F& f) {
  at::parallel_for(0, rows, 8, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++) f(row);
  });
}

inline void rms_norm_row(const float* in, const float* norm_weight, int64_t size, float eps, float* out) {
  const float squares = at::vec::map_reduce_all<float>([](Vec a) { return a * a; }, std::plus<Vec>(), in, size);
  const Vec scale(1 / std::sqrt(squares / size + eps));
  at::vec::map2([=](Vec a, Vec weight) { return a * scale * weight; }, out, in, norm_weight, size);
}

// activation(gate) * up, where `in` holds the gate and then up.
// SiLU is gate * sigmoid(gate). The tanh form of GELU is gate * sigmoid(2 sqrt(2 / pi) (gate + 0.044715 gate^3)).
inline void gate_row(const float* in, int64_t size, bool gelu, float* out) {
  auto activate = [=](Vec gate, Vec up) {
    const Vec logit = gelu ? Vec(1.5957691216f) * (gate + Vec(0.044715f) * gate * gate * gate) : gate;
    return gate / (Vec(1) + logit.neg().exp()) * up;
  };
  at::vec::map2(activate, out, in, in + size, size);
}

inline at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& norm_weight, double eps) {
  const int64_t rows = x.size(0), size = x.size(1);
  const float* in = checked_data<float>(x, {rows, size}, "x");
  const float* weight = checked_data<float>(norm_weight, {size}, "norm_weight");
  const at::Tensor y = at::empty({rows, size}, x.options());
  float* out = y.data_ptr<float>();
  for_each_row(rows, [=](int64_t row) { rms_norm_row(in + row * size, weight, size, eps, out + row * size); });
  return y;
}
