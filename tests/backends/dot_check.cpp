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
  constexpr int SIZE = 128 / Bits, TOP = (1 << Bits) - 1;
  std::mt19937 random(0);
  int wrong = 0;
  for (int trial = 0; trial < 2000; trial++) {
    int8_t x[SIZE];
    uint8_t weights[SIZE / 4][LANES][4];
    int sum_of_x = 0, expected[LANES] = {};
    for (int k = 0; k < SIZE; k++) {
      const int extremes[] = {127, -127, k % 4 < 2 ? 127 : -127, k % 4 < 2 ? -127 : 127};
      sum_of_x += x[k] = trial < 4 ? extremes[trial] : static_cast<int>(random() % 255) - 127;
      for (int lane = 0; lane < LANES; lane++) {
        const int kinds[] = {0, TOP, k % 4 < 2 ? 0 : TOP, static_cast<int>(random() % (TOP + 1))};
        weights[k / 4][lane][k % 4] = kinds[lane % 4];
        expected[lane] += (kinds[lane % 4] - ZERO_POINT<Bits>) * x[k];
      }
    }
    Ints sums = Ints{} + first_sum<Bits>(sum_of_x), bytes;
    for (int32_t k = 0, four; k < SIZE; k += 4) {
      std::memcpy(&bytes, weights[k / 4], sizeof bytes);
      std::memcpy(&four, x + k, 4);
      sums = dot<Bits>(sums, bytes, four);
    }
    for (int lane = 0; lane < LANES; lane++) wrong += group_sum<Bits>(sums)[lane] != expected[lane];
  }
  return wrong;
}

int main() { std::printf("%d %d\n", count_wrong_sums<4>(), count_wrong_sums<8>()); }
