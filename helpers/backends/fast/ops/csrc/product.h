// The one loop that all the fp32 arithmetic goes through: a few rows of activations times a strip of weights.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <type_traits>

using Vec = at::vec::Vectorized<float>;
constexpr int LANES = Vec::size();
constexpr int PANEL = 32;                      // Outputs whose weights are stored side by side.
constexpr int PANEL_VECS = PANEL / LANES;
constexpr int MAX_ROWS = LANES == 16 ? 8 : 3;  // As many as keep their sums in registers.

// Read LANES weights as fp32. Widening happens in registers, so memory delivers only the narrow bytes.
template <typename Weight>
C10_ALWAYS_INLINE Vec widen(const Weight* weights) {
  if constexpr (std::is_same_v<Weight, float>) {
    return Vec::loadu(weights);
  } else if constexpr (sizeof(Weight) == 1) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
    return at::vec::convert_int8_to_float(at::vec::Vectorized<Weight>::loadu_one_fourth(weights));
#else
    float wide[LANES];
    std::copy_n(weights, LANES, wide);
    return Vec::loadu(wide);
#endif
  } else {
    Vec wide;
    at::vec::load_to_float(weights, wide);
    return wide;
  }
}

// bf16 is the top half of fp32, so a shift and a mask widen 2 * LANES weights for less work than two calls to
// `widen`. They come out as the even ones and the odd ones, which `interleave2` can put back in order.
C10_ALWAYS_INLINE Vec widen_alternate(const at::BFloat16* weights, bool odd) {
  using Bits = at::vec::Vectorized<int32_t>;
  const Bits pairs = Bits::loadu(weights);
  return at::vec::cast<float>(odd ? pairs & Bits(~0xffff) : pairs << Bits(16));
}

// Inline every function that a tile calls. A real call would force the tile's sums out of registers and into memory.
#define TILE_FUNCTION __attribute__((noinline, flatten))

// A tile of sums. Loops over one are unrolled, which lets the compiler give each sum a register.
#define UNROLLED _Pragma("GCC unroll 32")
template <int Rows, int Vecs, typename F>
C10_ALWAYS_INLINE void for_each_sum(const F& f) {
  UNROLLED for (int row = 0; row < Rows; row++) UNROLLED for (int v = 0; v < Vecs; v++) f(row, v);
}

// sums[row] += x[row, k] * weights(k), over k. Each weight is read once, however many rows there are.
// core: begin
template <int Rows, int Vecs, typename Load>
C10_ALWAYS_INLINE void accumulate(Vec (&sums)[Rows][Vecs], const float* x, int64_t stride, int64_t count, Load load) {
  for (int64_t k = 0; k < count; k++) {
    UNROLLED for (int v = 0; v < Vecs; v++) {
      const Vec weights = load(k, v);
      UNROLLED for (int row = 0; row < Rows; row++)
        sums[row][v] = at::vec::fmadd(Vec(x[row * stride + k]), weights, sums[row][v]);
    }
  }
}
// core: end

// Call f with `value`, which is from 1 to Max, as a compile-time constant.
template <int Max, typename F>
C10_ALWAYS_INLINE void as_constant(int64_t value, const F& f) {
  if (value == Max) f(std::integral_constant<int, Max>());
  else if constexpr (Max > 1) as_constant<Max - 1>(value, f);
}

// Cover `count` rows, or panels, with few tiles of even size. f(first, size) gets the size as a compile-time constant.
template <int MaxSize = MAX_ROWS, typename F>
C10_ALWAYS_INLINE void for_each_tile(int64_t count, const F& f) {
  for (int64_t first = 0, tiles_left = (count + MaxSize - 1) / MaxSize; tiles_left > 0; tiles_left--) {
    const int64_t size = (count - first + tiles_left - 1) / tiles_left;
    as_constant<MaxSize>(size, [&](auto constant) { f(first, constant); });
    first += size;
  }
}

// Ask for memory well before it is read. The hardware does so too, but not across the end of a page.
C10_ALWAYS_INLINE void prefetch_ahead(const void* address, int bytes = 2048) {
  __builtin_prefetch(static_cast<const char*>(address) + bytes);
}

// Asks for weights ahead of a tile, which calls `passing` for each `Bytes` bytes that it reads.
struct Prefetcher {
  const char* next = nullptr;  // These two are for a tile of one panel. See `run_tiles_of_rows`.
  int64_t step = 0;            // How far `next` moves for each 64 bytes.

  template <int Panels, int Bytes = 64>
  C10_ALWAYS_INLINE void passing(const void* address) {
    if constexpr (Panels > 1) return prefetch_ahead(address, 512);
    __builtin_prefetch(next, 0, 2);  // Into the L2 cache.
    next += (step * Bytes + 63) / 64;
  }
};
