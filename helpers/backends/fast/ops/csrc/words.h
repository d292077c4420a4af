// Weights that are packed into int32 words, as GPTQ packs them: a word holds consecutive inputs of one output.
#pragma once

#include <cstring>

#include "level_table.h"
#include "matrix.h"

typedef float Floats __attribute__((vector_size(4 * LANES)));

template <typename To>
C10_ALWAYS_INLINE To read_as(const void* address) {
  To value;
  std::memcpy(static_cast<void*>(&value), address, sizeof value);
  return value;
}

C10_ALWAYS_INLINE Vec to_float(Ints integers) {
  const Floats floats = __builtin_convertvector(integers, Floats);
  return Vec::loadu(&floats);
}

// TorchOps.gptq_linear and nf4_linear, with fp32 activations. One multiplication by the scale serves a group's sum.
template <bool IsNf4>
struct WordProduct : Product {
  static constexpr int TILE_ROWS = MAX_ROWS, TILE_PANELS = LANES == 16 ? 4 : 1;
  // With these bits above a small integer, the result is the fp32 number 2^23 + integer. That saves a conversion.
  static constexpr int32_t BITS_OF_2_TO_THE_23 = 0x4b000000;
  const int64_t words_per_panel = num_words(), groups_per_panel = num_groups();
  const Ints shifts = Ints{} + static_cast<int>(bits), masks = ((Ints{} + 1) << shifts) - 1;
  const LevelTable table{levels};

  C10_ALWAYS_INLINE const int32_t* words_at(int64_t panel, int64_t word) const {
    return static_cast<const int32_t*>(weight) + (panel * words_per_panel + word) * PANEL;
  }

  C10_ALWAYS_INLINE Vec scale_at(int64_t panel, int64_t group, int lane) const {
    const int64_t index = (panel * groups_per_panel + group) * PANEL + lane;
    return scales ? widen(scales + index) : widen(wide_scales + index);
  }

  // The zero point plus 2^23.
  C10_ALWAYS_INLINE Vec zero_at(int64_t panel, int64_t group, int lane) const {
    return IsNf4 ? Vec(0) : widen(zeros + (panel * groups_per_panel + group) * PANEL + lane) + Vec(1 << 23);
  }

  // The weight in each word's lowest field, divided by its scale.
  C10_ALWAYS_INLINE Vec lowest_field(Ints words, Vec zero) const {
    if constexpr (IsNf4) return table.look_up(words);
    const Ints level = (words & masks) | BITS_OF_2_TO_THE_23;
    return read_as<Vec>(&level) - zero;
  }

  Vec dequantized(int64_t panel, int64_t input, int lane) const {
    const Ints words = read_as<Ints>(words_at(panel, input * bits / 32) + lane) >> static_cast<int>(input * bits % 32);
    const int64_t group = input / group_size;
    return lowest_field(words, zero_at(panel, group, lane)) * scale_at(panel, group, lane);
  }

  // Add one word's products to the sums. The word holds `count` inputs, starting with input `first`.
  template <int Rows, int Vecs>
  C10_ALWAYS_INLINE void add_word(Vec (&sums)[Rows][Vecs], Ints (&words)[Vecs], const Vec (&zero)[Vecs],
                                  int64_t first_row, int64_t first, int64_t count) const {
    const float* activations = x + first_row * inputs + first;
    if (IsNf4 && count == CODES_PER_WORD) {
      UNROLLED for (int v = 0; v < Vecs; v++) {
        Vec weights[CODES_PER_WORD];
        table.look_up_words(words[v], weights);
        UNROLLED for (int k = 0; k < CODES_PER_WORD; k++)
          UNROLLED for (int row = 0; row < Rows; row++)
            sums[row][v] = at::vec::fmadd(Vec(activations[row * inputs + k]), weights[k], sums[row][v]);
      }
    } else {
      accumulate(sums, activations, inputs, count, [&](int64_t, int v) {
        const Vec weights = lowest_field(words[v], zero[v]);
        words[v] >>= shifts;
        return weights;
      });
    }
  }

  template <int Rows, int Panels>
  TILE_FUNCTION void tile(int64_t first_row, int64_t first_panel, Prefetcher prefetcher) const {
    constexpr int Vecs = Panels * PANEL_VECS;
    const int64_t fields = 32 / bits, words_per_group = group_size / fields;
    auto panel_of = [=](int v) { return first_panel + v / PANEL_VECS; };
    auto lane_of = [](int v) { return v % PANEL_VECS * LANES; };
    Vec totals[Rows][Vecs];
    for_each_sum<Rows, Vecs>([&](int row, int v) { totals[row][v] = Vec(0); });
    for (int64_t group = 0, word = 0; group < groups_per_panel; group++) {
      Vec sums[Rows][Vecs], zero[Vecs];
      for_each_sum<Rows, Vecs>([&](int row, int v) { sums[row][v] = Vec(0); });
      UNROLLED for (int v = 0; v < Vecs; v++) zero[v] = zero_at(panel_of(v), group, lane_of(v));
      for (const int64_t end = std::min(word + words_per_group, words_per_panel); word < end; word++) {
        Ints words[Vecs];
        UNROLLED for (int v = 0; v < Vecs; v++) {
          const int32_t* address = words_at(panel_of(v), word) + lane_of(v);
          if (v * LANES % 16 == 0) prefetcher.passing<Panels>(address);
          words[v] = read_as<Ints>(address);
        }
        const int64_t first = word * fields;
        add_word(sums, words, zero, first_row, first, std::min(fields, inputs - first));
      }
      for_each_sum<Rows, Vecs>([&](int row, int v) {
        totals[row][v] = at::vec::fmadd(sums[row][v], scale_at(panel_of(v), group, lane_of(v)), totals[row][v]);
      });
    }
    finish_tile(totals, first_row, first_panel);
  }
};
