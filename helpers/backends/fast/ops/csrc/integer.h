// TorchOps.integer_linear: the activations are rounded to int8 as well, and the products are integer ones.
// A row is rounded alone, and its sums are added in one order in every tile, so no row affects another by even a bit.
#pragma once

#include "words.h"

// Neighbouring activations that share a scale: as many as four words hold. `quant/integer.py` says why.
template <int Bits>
struct RoundedGroup {
  static constexpr int WORDS = 4, SIZE = WORDS * 32 / Bits;
  Activation<Bits> levels[SIZE];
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
    UNROLLED for (int i = 0; i < SIZE; i++) levels[place_of<Bits>(i)] = in_order[i];
  }

  C10_ALWAYS_INLINE int32_t word_for(int word, int part) const {
    return read_as<int32_t>(reinterpret_cast<const char*>(levels) + 4 * (word * PARTS<Bits> + part));
  }
};

template <int Bits>
struct IntegerProduct : Product {
  using Group = RoundedGroup<Bits>;
  static constexpr int TILE_ROWS = LANES == 16 ? 6 : 4, TILE_PANELS = LANES == 16 ? 9 : 1;
  static constexpr int AT_ONCE = 2;  // Vectors of outputs whose integer sums are in registers together.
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
  TILE_FUNCTION void tile(int64_t first_row, int64_t first_panel, Prefetcher prefetcher) const {
    constexpr int Vecs = Panels * PANEL_VECS;
    Vec totals[Rows][Vecs];
    for_each_sum<Rows, Vecs>([&](int row, int v) { totals[row][v] = Vec(0); });
    for (int64_t group = 0; group < groups_per_row; group++) {
      auto activations = [&](int row) -> const Group& { return rounded[(first_row + row) * groups_per_row + group]; };
      UNROLLED for (int first = 0; first < Vecs; first += AT_ONCE) {
        // Make the compiler load the activations again. Without AVX512, too few registers are free to keep them.
        if constexpr (LANES < 16) asm volatile("" ::: "memory");
        const int64_t index = (first_panel + first / PANEL_VECS) * groups_per_row + group;
        const int lane = first % PANEL_VECS * LANES;
        Ints sums[Rows][AT_ONCE];
        for_each_sum<Rows, AT_ONCE>([&](int row, int v) { sums[row][v] = Ints{} + activations(row).start; });

        UNROLLED for (int word = 0; word < Group::WORDS; word++) {
          const int32_t* strip = static_cast<const int32_t*>(weight) + (index * Group::WORDS + word) * PANEL + lane;
          Ints words[AT_ONCE];
          UNROLLED for (int v = 0; v < AT_ONCE; v++) {
            if ((lane + v * LANES) % 16 == 0) prefetcher.passing<Panels>(strip + v * LANES);
            words[v] = read_as<Ints>(strip + v * LANES);
          }
          UNROLLED for (int part = 0; part < PARTS<Bits>; part++)
            for_each_sum<Rows, AT_ONCE>([&](int row, int v) {
              const Ints weights = part_of<Bits>(words[v], part);
              sums[row][v] = dot<Bits>(sums[row][v], weights, activations(row).word_for(word, part));
            });
        }

        const at::Half* scale = scales + index / (GROUP / Group::SIZE) * PANEL + lane;
        if (lane == 0) prefetch_ahead(scale, 128);
        for_each_sum<Rows, AT_ONCE>([&](int row, int v) {
          const Vec sum = to_float(group_sum<Bits>(sums[row][v])) * Vec(activations(row).scale);
          totals[row][first + v] = at::vec::fmadd(sum, widen(scale + v * LANES), totals[row][first + v]);
        });
      }
    }
    finish_tile(totals, first_row, first_panel);
  }
};
