// The integer dot product on each instruction set. A lane of a vector holds four bytes of one output's weights, and
// `dot` multiplies them by four bytes of activations. Integer sums are exact, so every version gives the same result.
//
// The including file defines LANES. A weight's byte is unsigned: it is the level plus ZERO_POINT.
#pragma once

#include <cstdint>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

// The compiler's own vector types. Their operators become SSE, AVX or Neon instructions.
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));

#define DOT_INLINE inline __attribute__((always_inline))

template <int Bits>
constexpr int ZERO_POINT = 1 << (Bits - 1);

#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool HAS_DOT_INSTRUCTION = true;
#else
constexpr bool HAS_DOT_INSTRUCTION = false;
#endif

// Only VNNI can take unsigned weights of 8 bits. The other versions subtract the zero point from each weight first.
#if defined(__AVX512VNNI__)
template <int Bits>
constexpr bool MAKES_SIGNED = false;
#else
template <int Bits>
constexpr bool MAKES_SIGNED = Bits == 8;
#endif

// With no dot instruction, a lane keeps two 16-bit sums until a group of 32 ends. Only 4-bit weights fit:
// 32 * 8 * 127 is below 2^15.
template <int Bits>
constexpr bool SUMS_IN_HALVES = Bits == 4 && !HAS_DOT_INSTRUCTION;

// What a group's sum starts from, so that the zero point cancels: sum((level + zero) * x) - zero * sum(x).
template <int Bits>
DOT_INLINE int32_t first_sum(int32_t sum_of_activations) {
  const int32_t correction = MAKES_SIGNED<Bits> ? 0 : -ZERO_POINT<Bits> * sum_of_activations;
  return SUMS_IN_HALVES<Bits> ? correction & 0xffff : correction;
}

#if defined(__AVX512BW__)
#define X86(name) _mm512_##name
typedef __m512i Register;
#elif defined(__AVX2__)
#define X86(name) _mm256_##name
typedef __m256i Register;
#endif

// Add each lane's two 16-bit halves.
DOT_INLINE Ints add_halves(Shorts halves) {
#if defined(X86)
  return (Ints)X86(madd_epi16)((Register)halves, X86(set1_epi16)(1));
#else
  return ((Ints)((Words)halves << 16) >> 16) + ((Ints)halves >> 16);
#endif
}

// Multiply the bytes, and add neighbouring products in 16 bits.
template <bool Signed>
DOT_INLINE Shorts multiply_pairs(Ints weights, Ints activations) {
#if defined(X86)
  // `maddubs` wants one unsigned operand, and 2 * 255 * 127 would overflow. So move a weight's sign to its activation.
  Register w = (Register)weights, x = (Register)activations;
  if constexpr (Signed) {
#if defined(__AVX512BW__)
    x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
#else
    x = _mm256_sign_epi8(x, w);
#endif
    w = X86(abs_epi8)(w);
  }
  return (Shorts)X86(maddubs_epi16)(w, x);
#else
  auto low_bytes = [](Ints bytes) { return (Shorts)((UnsignedShorts)bytes << 8) >> 8; };
  auto high_bytes = [](Ints bytes) { return (Shorts)bytes >> 8; };
  return low_bytes(weights) * low_bytes(activations) + high_bytes(weights) * high_bytes(activations);
#endif
}

template <int Bits>
DOT_INLINE Ints dot(Ints sums, Ints weights, int32_t four_activations) {
  const Ints activations = Ints{} + four_activations;
  if constexpr (MAKES_SIGNED<Bits>) weights ^= static_cast<int32_t>(0x80808080);
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((Register)sums, (Register)weights, (Register)activations);
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)activations);
#else
  const Shorts pairs = multiply_pairs<MAKES_SIGNED<Bits>>(weights, activations);
  if constexpr (SUMS_IN_HALVES<Bits>) return (Ints)((UnsignedShorts)sums + (UnsignedShorts)pairs);
  else return sums + add_halves(pairs);
#endif
}

// The sum of level * activation over a group, from what `dot` has added up.
template <int Bits>
DOT_INLINE Ints group_sum(Ints sums) {
  return SUMS_IN_HALVES<Bits> ? add_halves((Shorts)sums) : sums;
}
