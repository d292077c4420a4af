// The integer dot product on each instruction set. A lane of a vector holds a word of one output's weights, and `dot`
// multiplies a part of that word by a word of activations. Integer sums are exact, so all versions give one result.
//
// The including file defines LANES. A weight's field is unsigned: it is the level plus ZERO_POINT.
#pragma once

#include <cstdint>
#include <type_traits>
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

// With no dot instruction, two products of bytes are added in 16 bits, where 2 * 255 * 127 would overflow. So 8-bit
// weights are then multiplied as 16-bit numbers. An activation's level is from -127 to 127 in either type.
template <int Bits>
using Activation = std::conditional_t<Bits == 8 && !HAS_DOT_INSTRUCTION, int16_t, int8_t>;

// `dot` needs each weight to be as wide as an activation. A word of narrower weights is therefore split into two
// parts: the even fields and the odd fields.
template <int Bits>
constexpr int PARTS = 8 * sizeof(Activation<Bits>) / Bits;

template <int Bits>
DOT_INLINE Ints part_of(Ints words, int part) {
  if constexpr (PARTS<Bits> == 1) return words;
  return (Ints)((UnsignedShorts)words >> Bits * part) & (Bits == 4 ? 0x0f0f0f0f : 0x00ff00ff);
}

// Where the activation of input `i` is stored, so that the activations of each part make up a word.
template <int Bits>
constexpr int place_of(int i) {
  constexpr int FIELDS = 32 / Bits;
  return i / FIELDS * FIELDS + i % PARTS<Bits> * (FIELDS / PARTS<Bits>) + i % FIELDS / PARTS<Bits>;
}

// Arm's instruction takes signed bytes, so the zero point is subtracted from an 8-bit weight first.
#if defined(__ARM_FEATURE_DOTPROD)
template <int Bits>
constexpr bool MAKES_SIGNED = Bits == 8;
#else
template <int Bits>
constexpr bool MAKES_SIGNED = false;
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

// Multiply bytes, and add neighbouring products in 16 bits.
DOT_INLINE Shorts multiply_bytes(Ints weights, Ints activations) {
#if defined(X86)
  return (Shorts)X86(maddubs_epi16)((Register)weights, (Register)activations);
#else
  auto low_bytes = [](Ints bytes) { return (Shorts)((UnsignedShorts)bytes << 8) >> 8; };
  auto high_bytes = [](Ints bytes) { return (Shorts)bytes >> 8; };
  return low_bytes(weights) * low_bytes(activations) + high_bytes(weights) * high_bytes(activations);
#endif
}

// Multiply 16-bit numbers, and add neighbouring products in 32 bits.
DOT_INLINE Ints multiply_shorts(Ints weights, Ints activations) {
#if defined(X86)
  return (Ints)X86(madd_epi16)((Register)weights, (Register)activations);
#else
  return add_halves((Shorts)weights * (Shorts)activations);
#endif
}

template <int Bits>
DOT_INLINE Ints dot(Ints sums, Ints weights, int32_t word_of_activations) {
  const Ints activations = Ints{} + word_of_activations;
  if constexpr (MAKES_SIGNED<Bits>) weights ^= static_cast<int32_t>(0x80808080);
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((Register)sums, (Register)weights, (Register)activations);
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)activations);
#else
  if constexpr (Bits == 4) sums = (Ints)((UnsignedShorts)sums + (UnsignedShorts)multiply_bytes(weights, activations));
  else sums += multiply_shorts(weights, activations);
#if defined(X86)
  asm("" : "+v"(sums));  // Add now. GCC would do all of a group's multiplications first, and run out of registers.
#endif
  return sums;
#endif
}

// The sum of level * activation over a group, from what `dot` has added up.
template <int Bits>
DOT_INLINE Ints group_sum(Ints sums) {
  return SUMS_IN_HALVES<Bits> ? add_halves((Shorts)sums) : sums;
}
