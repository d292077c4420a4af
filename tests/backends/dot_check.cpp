// Compares `dot.h` with plain arithmetic, on the extreme levels and on random ones. It needs no torch.
#include <cstdio>
#include <cstring>
#include <random>

#if defined(__AVX512BW__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
#include "dot.h"

template <int Bits>
int count_wrong_sums() {
  constexpr int FIELDS = 32 / Bits, WORDS = 4, SIZE = WORDS * FIELDS, TOP = (1 << Bits) - 1;
  std::mt19937 random(0);
  int wrong = 0;
  for (int trial = 0; trial < 2000; trial++) {
    Activation<Bits> activations[SIZE];
    Words weights[WORDS] = {};
    int sum_of_x = 0, expected[LANES] = {};
    for (int k = 0; k < SIZE; k++) {
      const int extremes[] = {127, -127, k % 4 < 2 ? 127 : -127, k % 4 < 2 ? -127 : 127};
      const int x = trial < 4 ? extremes[trial] : static_cast<int>(random() % 255) - 127;
      activations[place_of<Bits>(k)] = x;
      sum_of_x += x;
      for (int lane = 0; lane < LANES; lane++) {
        const int kinds[] = {0, TOP, k % 4 < 2 ? 0 : TOP, static_cast<int>(random() % (TOP + 1))};
        weights[k / FIELDS][lane] |= static_cast<uint32_t>(kinds[lane % 4]) << k % FIELDS * Bits;
        expected[lane] += (kinds[lane % 4] - ZERO_POINT<Bits>) * x;
      }
    }
    int32_t words_of_x[WORDS][PARTS<Bits>];
    std::memcpy(words_of_x, activations, sizeof activations);
    Ints sums = Ints{} + first_sum<Bits>(sum_of_x);
    for (int word = 0; word < WORDS; word++)
      for (int part = 0; part < PARTS<Bits>; part++)
        sums = dot<Bits>(sums, part_of<Bits>((Ints)weights[word], part), words_of_x[word][part]);
    for (int lane = 0; lane < LANES; lane++) wrong += group_sum<Bits>(sums)[lane] != expected[lane];
  }
  return wrong;
}

int main() { std::printf("%d %d\n", count_wrong_sums<4>(), count_wrong_sums<8>()); }
