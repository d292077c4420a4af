// TorchOps.integer_linear: the activations are rounded to int8 as well, and the products are integer ones.
// A row is rounded alone, and its sums are added in one order in every tile, so no row affects another by even a bit.
#pragma once

#include "words.h"

// Neighbouring activations that share a scale: as many as four words hold. `quant/integer.py` says why.
template <int Bits>
struct RoundedGroup {
  static constexpr int WORDS = 4, SIZE = WORDS * 32 / Bits;
  int8_t levels[SIZE];
  float scale;
  int32_t start;  // See first_sum.

  // `count` is below SIZE only in the padding at the end of a row.
  C10_ALWAYS_INLINE void round(const float* in, int64_t count) {
    float padded[SIZE];
    if (count < SIZE) {
      for (int i = 0; i < SIZE; i++) padded[i] = i < count ? in[i] : 0;
      in = padded;
    }
    // The bits of magnitudes are in the same order as the magnitudes, and NaN's come last.
    auto larger = [](Vec a, Vec b) {
      return at::vec::cast<float>(at::vec::maximum(at::vec::cast<int32_t>(a), at::vec::cast<int32_t>(b)));
    };
    Vec largest(0);
    for (int i = 0; i < SIZE; i += LANES) largest = larger(largest, Vec::loadu(in + i).abs());
    scale = std::max(at::vec::vec_reduce_all<float>(larger, largest) / 127, 1e-30f);

    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    int8_t in_order[SIZE];
    Vec sum(0);
    for (int i = 0; i < SIZE; i += LANES) {
      const Vec rounded = (Vec::loadu(in + i) / Vec(scale)).round();
      const Bytes bytes = __builtin_convertvector(__builtin_convertvector(read_as<Floats>(&rounded), Ints), Bytes);
      std::memcpy(in_order + i, &bytes, LANES);
      sum += rounded;
    }
    start = std::isfinite(scale) ? first_sum<Bits>(at::vec::vec_reduce_all<float>(std::plus<Vec>(), sum)) : 0;
    // The low halves of a word's bytes are its even 4-bit fields, and the high halves its odd ones.
    UNROLLED for (int i = 0; i < SIZE; i++)
      levels[Bits == 4 ? i / 8 * 8 + i % 2 * 4 + i % 8 / 2 : i] = in_order[i];
  }
};

template <int Bits>
struct IntegerProduct : Product {
  using Group = RoundedGroup<Bits>;
  static constexpr int TILE_ROWS = LANES == 16 ? 6 : 2, TILE_PANELS = LANES == 16 ? 9 : 2;
  static constexpr int PARTS = 8 / Bits;  // How many weights a byte holds.
  const int64_t groups_per_row = num_words() / Group::WORDS;
  const std::unique_ptr<Group[]> rounded{new Group[rows * groups_per_row]};

  void round_activations() const {
    at::parallel_for(0, rows, 2, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; row++)
        for (int64_t group = 0; group < groups_per_row; group++) {
          const int64_t first = group * Group::SIZE;
          rounded[row * groups_per_row + group].round(x + row * inputs + first, inputs - first);
        }
    });
  }

  template <int Rows, int Panels>
  C10_NOINLINE void tile(int64_t first_row, int64_t first_panel, Prefetcher prefetcher) const {
    constexpr int Vecs = Panels * PANEL_VECS;
    Vec totals[Rows][Vecs];
    for_each_sum<Rows, Vecs>([&](int row, int v) { totals[row][v] = Vec(0); });
    for (int64_t group = 0; group < groups_per_row; group++) {
      auto activations = [&](int row) -> const Group& { return rounded[(first_row + row) * groups_per_row + group]; };
      auto index = [&](int v) { return (first_panel + v / PANEL_VECS) * groups_per_row + group; };
      Ints sums[Rows][Vecs];
      for_each_sum<Rows, Vecs>([&](int row, int v) { sums[row][v] = Ints{} + activations(row).start; });

      UNROLLED for (int word = 0; word < Group::WORDS; word++) {
        UNROLLED for (int v = 0; v < Vecs; v++) {
          const int32_t* strip = static_cast<const int32_t*>(weight) + (index(v) * Group::WORDS + word) * PANEL;
          const int32_t* address = strip + v % PANEL_VECS * LANES;
          if (v * LANES % 16 == 0) prefetcher.passing<Panels>(address);
          const Ints words = read_as<Ints>(address);
          UNROLLED for (int part = 0; part < PARTS; part++) {
            const Ints weights = Bits == 4 ? (words >> 4 * part) & 0x0f0f0f0f : words;
            UNROLLED for (int row = 0; row < Rows; row++) {
              const int32_t four = read_as<int32_t>(activations(row).levels + 4 * (word * PARTS + part));
              sums[row][v] = dot<Bits>(sums[row][v], weights, four);
            }
          }
        }
      }

      for_each_sum<Rows, Vecs>([&](int row, int v) {
        const at::Half* scale = scales + index(v) / (GROUP / Group::SIZE) * PANEL + v % PANEL_VECS * LANES;
        if (row == 0 && v % PANEL_VECS == 0) prefetch_ahead(scale, 128);
        const Vec sum = to_float(group_sum<Bits>(sums[row][v])) * Vec(activations(row).scale);
        totals[row][v] = at::vec::fmadd(sum, widen(scale), totals[row][v]);
      });
    }
    finish_tile(totals, first_row, first_panel);
  }
};
