// Seeded numbers that are the same under every standard library.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>

namespace attention_grid::test {

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  /// Within [low, high].
  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }

  /// Within [0, 1).
  double uniform() { return static_cast<double>(engine_() >> 11) * 0x1p-53; }

  /// Bell-shaped, with mean 0 and variance 1.
  double normal() { return 2 * (uniform() + uniform() + uniform() - 1.5); }

  bool chance(double probability) { return uniform() < probability; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace attention_grid::test
