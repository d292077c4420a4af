// NF4's 16 levels, looked up for a vector of 4-bit codes at once.
#pragma once

#include "product.h"
// dot.h needs LANES.
#include "dot.h"

constexpr int CODES_PER_WORD = 8;

struct LevelTable {
  const float* levels;
  alignas(32) uint8_t byte_tables[4][16];  // byte_tables[b][code] is byte b of levels[code].

  explicit LevelTable(const float* levels) : levels(levels) {
    if (!levels) return;  // A GPTQ matrix has no table of levels.
    for (int code = 0; code < 16; code++)
      for (int b = 0; b < 4; b++) byte_tables[b][code] = reinterpret_cast<const uint8_t*>(levels + code)[b];
  }

  // levels[code], for the code in the low 4 bits of each lane.
  C10_ALWAYS_INLINE Vec look_up(Ints codes) const {
#if defined(CPU_CAPABILITY_AVX512)
    return _mm512_permutexvar_ps((__m512i)codes, _mm512_loadu_ps(levels));
#elif defined(CPU_CAPABILITY_AVX2)  // Look in both halves of the table, and let the code's fourth bit choose.
    const __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(levels), (__m256i)codes);
    const __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(levels + 8), (__m256i)codes);
    return _mm256_blendv_ps(low, high, (__m256)((Words)codes << 28));
#else
    float values[LANES];
    for (int lane = 0; lane < LANES; lane++) values[lane] = levels[codes[lane] & 15];
    return Vec::loadu(values);
#endif
  }

  // values[k] is the level of code k in each lane's word.
  C10_ALWAYS_INLINE void look_up_words(Ints words, Vec (&values)[CODES_PER_WORD]) const {
#if defined(CPU_CAPABILITY_AVX2)
    // AVX2 looks up bytes much faster than floats. So look up each of a level's four bytes, and join those bytes.
    // The transpose puts byte 0 of four words side by side, then byte 1 of those words, and so on.
    const __m128i transpose = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const Ints transposed = (Ints)_mm256_shuffle_epi8((__m256i)words, _mm256_broadcastsi128_si256(transpose));
    UNROLLED for (int odd = 0; odd < 2; odd++) {  // A byte holds an even-numbered code and an odd-numbered code.
      const __m256i codes = (__m256i)part_of<4>(transposed, odd);
      __m256i bytes[4];
      UNROLLED for (int b = 0; b < 4; b++) {
        const __m128i table = _mm_load_si128(reinterpret_cast<const __m128i*>(byte_tables[b]));
        bytes[b] = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), codes);
      }
      // Join the bytes into 16-bit halves, and the halves into floats.
      const __m256i low[] = {_mm256_unpacklo_epi8(bytes[0], bytes[1]), _mm256_unpackhi_epi8(bytes[0], bytes[1])};
      const __m256i high[] = {_mm256_unpacklo_epi8(bytes[2], bytes[3]), _mm256_unpackhi_epi8(bytes[2], bytes[3])};
      UNROLLED for (int i = 0; i < 2; i++) {
        values[4 * i + odd] = (__m256)_mm256_unpacklo_epi16(low[i], high[i]);
        values[4 * i + 2 + odd] = (__m256)_mm256_unpackhi_epi16(low[i], high[i]);
      }
    }
#else
    UNROLLED for (int k = 0; k < CODES_PER_WORD; k++) values[k] = look_up(words >> 4 * k);
#endif
  }
};
