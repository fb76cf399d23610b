#include "backend/portable/policy.h"
#include "core/chunk.h"
#include "problem/quantize/problem.h"

namespace attention_grid::AG_BACKEND {
namespace {

constexpr int kGroup = Int8Format::kGroup;
constexpr float kLargestCode = Int8Format::kLargestCode;

/// A group tries this many factors, from the least that holds it. Which of them rounds best is
/// chance, and the choice takes a fifth off the error of the logits.
constexpr int kTrials = 4;
constexpr int kFactorOfLargest = Int8Format::kLargestFactor + 1 - kTrials;

/// The inverse of a smaller row's scale could overflow, so such a row becomes 0.
constexpr float kSmallest = 0x1p-110F;

constexpr uint32_t kInfinityBits = 0x7F800000;

/// To the nearest integer. The sum has no bits for a fraction.
AG_INLINE float rounded(float x) { return x + 0x1.8p23F - 0x1.8p23F; }

AG_INLINE uint32_t magnitude_bits(float x) { return bits_of_float(x) & 0x7FFFFFFF; }

template <DType kDType>
struct Row {
  AG_INLINE Row(const Int8Conversion& c, int64_t index) : c(c), at(c.extents, index) {}

  AG_INLINE float real(int32_t channel) const {
    return static_cast<float>(
        load_real<RealFor<kDType>>({c.floats.data, kDType}, at.in(c.floats, channel)));
  }

  AG_INLINE uint8_t& byte(int32_t index) const {
    return static_cast<uint8_t*>(c.int8.data)[at.in(c.int8, index)];
  }

  const Int8Conversion c;
  const RowIndex at;
};

/// For a group in units of the row's scale. Queries tend to be large where keys are, so the error
/// of a large channel counts for more.
AG_INLINE int best_factor(const float* group) {
  float sizes[kGroup];
  float largest = 0;
  for (int i = 0; i < kGroup; ++i) {
    sizes[i] = float_of_bits(magnitude_bits(group[i]));
    largest = greater(largest, sizes[i]);
  }
  const int least = lesser(static_cast<int>(largest * (1 / kLargestCode)) + 1, kFactorOfLargest);
  float errors[kTrials] = {};
  for (const float size : sizes) {
    for (int trial = 0; trial < kTrials; ++trial) {
      const auto factor = static_cast<float>(least + trial);
      const float miss = rounded(size * (1 / factor)) * factor - size;
      errors[trial] += miss * miss * size;
    }
  }
  // Bits of positive floats compare as the floats do, so the trial can ride in the lowest ones.
  uint32_t best = kInfinityBits;
  for (uint32_t trial = 0; trial < kTrials; ++trial) {
    best = lesser(best, bits_of_float(errors[trial]) / kTrials * kTrials + trial);
  }
  return least + static_cast<int>(best % kTrials);
}

template <DType kDType>
struct QuantizeRow {
  Int8Conversion c;

  AG_INLINE void operator()(int64_t /*unused*/, int64_t index) const {
    const Row<kDType> row(c, index);
    const Int8Format format = c.format;
    uint32_t bits = 0;
    for (int32_t i = 0; i < format.width; ++i) bits = greater(bits, magnitude_bits(row.real(i)));
    const bool is_finite = bits < kInfinityBits;
    const bool has_codes = is_finite && float_of_bits(bits) >= kSmallest;
    const float range =
        kLargestCode * static_cast<float>(format.has_factors ? kFactorOfLargest : 1);
    const float scale = has_codes ? float_of_bits(bits) / range : 0;
    const float inverse = has_codes ? 1 / scale : 0;

    for (int32_t first = 0; first < format.width; first += 2 * kGroup) {
      float units[2 * kGroup] = {};
      for (int i = 0; i < 2 * kGroup && has_codes; ++i) units[i] = row.real(first + i) * inverse;
      if (format.has_factors) {
        const int factors[] = {best_factor(units), best_factor(units + kGroup)};
        row.byte(format.factor_byte(first)) = static_cast<uint8_t>(factors[0] | factors[1] << 4);
        for (int i = 0; i < 2 * kGroup; ++i) {
          const auto factor = factors[i / kGroup];
          units[i] *= 1 / static_cast<float>(factor);
        }
      }
      for (int i = 0; i < 2 * kGroup; ++i) {
        row.byte(first + i) = static_cast<uint8_t>(static_cast<int>(rounded(units[i])));
      }
    }
    const uint32_t stored = is_finite ? bits_of_float(scale) : 0x7FC00000;
    for (int i = 0; i < 4; ++i) {
      row.byte(format.scale_byte() + i) = static_cast<uint8_t>(stored >> 8 * i);
    }
  }
};

/// One call for the channels that share a byte of factors.
template <DType kDType>
struct DequantizeGroups {
  Int8Conversion c;

  AG_INLINE void operator()(int64_t index, int64_t piece) const {
    const Row<kDType> row(c, index);
    const auto first = static_cast<int32_t>(piece) * 2 * kGroup;
    uint32_t scale = 0;
    for (int i = 0; i < 4; ++i) scale |= uint32_t{row.byte(c.format.scale_byte() + i)} << 8 * i;
    const int factors = c.format.has_factors ? row.byte(c.format.factor_byte(first)) : 0x11;
    for (int i = 0; i < 2 * kGroup; ++i) {
      const int units = ((row.byte(first + i) ^ 0x80) - 0x80) * (factors >> i / kGroup * 4 & 15);
      store_real<RealFor<kDType>>({c.floats.data, kDType}, row.at.in(c.floats, first + i),
                                  static_cast<float>(units) * float_of_bits(scale));
    }
  }
};

void quantize(const Int8Conversion& c, Call& call) {
  with_dtype(c.floats.dtype, [&]<DType kDType>() {
    Policy(call).for_each(1, c.extents.row_count(), 200.0 * c.format.width, QuantizeRow<kDType>{c});
  });
}

void dequantize(const Int8Conversion& c, Call& call) {
  with_dtype(c.floats.dtype, [&]<DType kDType>() {
    Policy(call).for_each(c.extents.row_count(), c.format.width / (2 * kGroup), 1000,
                          DequantizeGroups<kDType>{c});
  });
}

}  // namespace

template <>
QuantizeKernels kernels() {
  return {quantize, dequantize};
}

}  // namespace attention_grid::AG_BACKEND
