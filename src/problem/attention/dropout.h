// The dropout mask: a function of (seed, b, h, query row, key row), the same on every back end.
//
// Each query and each key gets a well-mixed 32-bit code, once per tile. A pair then costs two
// multiplications.
#pragma once

#include "core/portable.h"

namespace attention_grid {

class Dropout {
 public:
  Dropout() = default;

  AG_INLINE Dropout(double rate, int64_t seed, int64_t b)
      : stream_(mix(mix(static_cast<uint64_t>(seed)) + static_cast<uint64_t>(b))),
        threshold_(static_cast<uint32_t>(lesser(rate * 0x1p32, 0x1p32 - 1))) {}

  /// What the kept probabilities are multiplied by.
  AG_INLINE static double gain(double rate) { return rate < 1 ? 1 / (1 - rate) : 0; }

  AG_INLINE uint32_t query_code(int32_t h, int32_t row) const {
    return code((static_cast<uint64_t>(h) + 1) << 32 | static_cast<uint32_t>(row));
  }

  AG_INLINE uint32_t key_code(int32_t row) const { return code(static_cast<uint32_t>(row)); }

  /// `Codes` is uint32_t or a vector of them.
  template <class Codes>
  AG_INLINE auto keeps(Codes query, Codes key) const {
    Codes bits = (query ^ key) * 0x9E3779B1U;
    bits = (bits ^ (bits >> 15)) * 0x85EBCA77U;
    return bits >= threshold_;
  }

 private:
  // The SplitMix64 step.
  AG_INLINE static uint64_t mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15U;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31);
  }

  AG_INLINE uint32_t code(uint64_t index) const {
    return static_cast<uint32_t>(mix(stream_ ^ index) >> 32);
  }

  uint64_t stream_ = 0;
  uint32_t threshold_ = 0;
};

}  // namespace attention_grid
