// The int8 rows of keys and values.
//
//   a value   D codes, a float32 scale                   element = code * scale
//   a key     D codes, D / 4 factors, a float32 scale    element = code * factor * scale
//
// A few channels of a key are often ten times the others, so each four channels have a factor of
// four bits, the earlier of two in the low half of a byte. Scales for each channel would do as
// much, but they would make a row depend on other tokens, hidden and later ones among them.
#pragma once

#include "core/portable.h"

namespace attention_grid {

struct Int8Format {
  static constexpr int kLargestCode = 127;
  static constexpr int kLargestFactor = 15;
  static constexpr int kGroup = 4;     ///< Channels that share a factor.
  static constexpr int kMultiple = 8;  ///< Of every width.

  int32_t width;  ///< In channels.
  bool has_factors;

  AG_INLINE static Int8Format of_keys(int32_t width) { return {width, true}; }
  AG_INLINE static Int8Format of_values(int32_t width) { return {width, false}; }

  /// Where in a row these are. The scale need not be aligned.
  AG_INLINE int32_t factor_byte(int32_t channel) const { return width + channel / (2 * kGroup); }
  AG_INLINE int32_t scale_byte() const { return has_factors ? factor_byte(width) : width; }

  AG_INLINE int32_t bytes() const { return scale_byte() + 4; }
};

}  // namespace attention_grid
