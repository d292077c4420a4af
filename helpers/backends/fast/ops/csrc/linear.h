// TorchOps.linear and int8_linear, for weights packed as [panel, input, PANEL]. Each panel is read front to back.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "checks.h"
#include "product.h"

constexpr int GROUP = 32;        // Inputs whose int8 weights share a scale.
constexpr int CACHED_ROWS = 64;  // Rows of activations that stay in the cache while the panels go by.
// A single row reads this many panels side by side, because a core gets more bandwidth from several streams than from
// one. The row's sums for all of these panels must fit in the registers.
constexpr int MAX_PANELS = LANES == 16 ? 8 : 2;
template <typename Weight>
constexpr bool ALTERNATE = std::is_same_v<Weight, at::BFloat16>;  // See widen_alternate.

struct Product {
  int64_t rows, inputs, outputs;
  const float *x, *bias, *residual;
  const at::Half* scales;  // [panel, group, PANEL]
  float* y;

  const at::Half* scales_at(int64_t panel, int64_t input) const {
    return scales + (panel * at::divup(inputs, GROUP) + input / GROUP) * PANEL;
  }

  // Add the bias and the residual, and store the result. The last panel may reach past the last output.
  C10_ALWAYS_INLINE void finish(Vec sum, int64_t row, int64_t output) const {
    const int64_t count = std::min<int64_t>(LANES, outputs - output), offset = row * outputs + output;
    if (count <= 0) return;
    if (bias) sum += Vec::loadu(bias + output, count);
    if (residual) sum += Vec::loadu(residual + offset, count);
    sum.store(y + offset, count);
  }

  // The outputs of `Panels` neighbouring panels, for `Rows` rows. Each panel has PANEL_VECS of a row's sums.
  template <int Rows, int Panels, typename Weight>
  C10_NOINLINE void tile(const Weight* weights, int64_t first_panel, int64_t first_row) const {
    constexpr int Vecs = Panels * PANEL_VECS;
    auto add = [&](Vec (&sums)[Rows][Vecs], int64_t first, int64_t count) {
      for_each_sum<Rows, Vecs>([&](int row, int v) { sums[row][v] = Vec(0); });
      accumulate(sums, x + first_row * inputs + first, inputs, count, [=, inputs = inputs](int64_t k, int v) {
        const Weight* strip = weights + ((first_panel + v / PANEL_VECS) * inputs + first + k) * PANEL;
        const int part = v % PANEL_VECS;
        if (part * LANES * sizeof(Weight) % 64 == 0) prefetch_ahead(strip + part * LANES, Panels > 1 ? 512 : 2048);
        if constexpr (ALTERNATE<Weight>) return widen_alternate(strip + part / 2 * 2 * LANES, part % 2);
        else return widen(strip + part * LANES);
      });
    };
    Vec totals[Rows][Vecs];
    if constexpr (std::is_same_v<Weight, int8_t>) {  // One multiplication by the scale serves a whole group's sum.
      for_each_sum<Rows, Vecs>([&](int row, int v) { totals[row][v] = Vec(0); });
      for (int64_t first = 0; first < inputs; first += GROUP) {
        Vec sums[Rows][Vecs];
        add(sums, first, std::min<int64_t>(GROUP, inputs - first));
        for_each_sum<Rows, Vecs>([&](int row, int v) {
          const at::Half* scale = scales_at(first_panel + v / PANEL_VECS, first) + v % PANEL_VECS * LANES;
          if (row == 0 && v % PANEL_VECS == 0) prefetch_ahead(scale);
          totals[row][v] = at::vec::fmadd(sums[row][v], widen(scale), totals[row][v]);
        });
      }
    } else {
      add(totals, 0, inputs);
      if constexpr (ALTERNATE<Weight>)
        for_each_sum<Rows, Vecs / 2>([&](int row, int pair) {
          Vec &even = totals[row][2 * pair], &odd = totals[row][2 * pair + 1];
          std::tie(even, odd) = at::vec::interleave2(even, odd);
        });
    }
    for_each_sum<Rows, Vecs>(
        [&](int row, int v) { finish(totals[row][v], first_row + row, first_panel * PANEL + v * LANES); });
  }

  template <typename Weight>
  void direct(const Weight* weights) const {
    at::parallel_for(0, at::divup(outputs, PANEL), 1, [&](int64_t begin, int64_t end) {
      if (rows == 1)
        return for_each_tile<MAX_PANELS>(end - begin, [&](int64_t panel, auto width) {
          tile<1, decltype(width)::value>(weights, begin + panel, 0);
        });
      for (int64_t first = 0; first < rows; first += CACHED_ROWS)
        for (int64_t panel = begin; panel < end; panel++)
          for_each_tile(std::min<int64_t>(CACHED_ROWS, rows - first), [&](int64_t row, auto height) {
            tile<decltype(height)::value, 1>(weights, panel, first + row);
          });
    });
  }

  // With many rows, arithmetic is the limit and not memory. Convert a tile of weights to fp32 for ATen's matmul.
  template <typename Weight>
  void through_aten(const Weight* weights, const at::Tensor& activations) const {
    constexpr int64_t TILE_PANELS = 16;
    const int64_t panels = at::divup(outputs, PANEL);
    for (int64_t first = 0; first < panels; first += TILE_PANELS) {
      const int64_t width = std::min(TILE_PANELS, panels - first) * PANEL;
      const at::Tensor wide = at::empty({inputs, width}, activations.options());
      float* out = wide.data_ptr<float>();
      at::parallel_for(0, inputs, 1, [&](int64_t begin, int64_t end) {
        for (int64_t k = begin; k < end; k++)
          for (int64_t column = 0; column < width; column += LANES) {
            const int64_t panel = first + column / PANEL, lane = column % PANEL;
            const Vec weight = widen(weights + (panel * inputs + k) * PANEL + lane);
            (scales ? weight * widen(scales_at(panel, k) + lane) : weight).store(out + k * width + column);
          }
      });
      const at::Tensor product = at::mm(activations, wide);
      const float* sums = product.const_data_ptr<float>();
      at::parallel_for(0, rows, 1, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; row++)
          for (int64_t column = 0; column < width; column += LANES)
            finish(Vec::loadu(sums + row * width + column), row, first * PANEL + column);
      });
    }
  }
};

// x times the weights, plus the bias, plus `residual`.
inline at::Tensor linear_plus(const OptionalTensor& residual, const at::Tensor& x, const at::Tensor& weight,
                              const OptionalTensor& scales, const OptionalTensor& bias, int64_t outputs,
                              int64_t direct_rows) {
  const int64_t rows = x.size(0), inputs = weight.size(1), panels = at::divup(outputs, PANEL);
  check_tensor(x, {rows, inputs}, at::kFloat, "x");
  check_tensor(weight, {panels, inputs, PANEL}, weight.scalar_type(), "weight");
  TORCH_CHECK(scales.has_value() == (weight.scalar_type() == at::kChar), "int8 weights, and only they, need scales");

  const at::Tensor y = at::empty({rows, outputs}, x.options());
  const Product product{rows, inputs, outputs, x.const_data_ptr<float>(),
                        checked_data<float>(bias, {outputs}, "bias"),
                        checked_data<float>(residual, {rows, outputs}, "residual"),
                        checked_data<at::Half>(scales, {panels, at::divup(inputs, GROUP), PANEL}, "scales"),
                        y.data_ptr<float>()};
  auto run = [&](auto* weights) {
    if (rows <= direct_rows) product.direct(weights);
    else product.through_aten(weights, x);
  };
  switch (weight.scalar_type()) {
    case at::kChar: run(weight.const_data_ptr<int8_t>()); break;
    case at::kBFloat16: run(weight.const_data_ptr<at::BFloat16>()); break;
    case at::kHalf: run(weight.const_data_ptr<at::Half>()); break;
    default: run(weight.const_data_ptr<float>());
  }
  return y;
}

inline at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const OptionalTensor& scales,
                         const OptionalTensor& bias, int64_t outputs, int64_t direct_rows) {
  return linear_plus({}, x, weight, scales, bias, outputs, direct_rows);
}
