// Where the elements of a view lie in memory, and whether any of them share an address.
#pragma once

#include <optional>

#include "core/portable.h"

namespace attention_grid {

/// The most elements that a tensor may have, with an empty axis counted as 1, and the most that its
/// strides may reach. Sums of a few offsets in bytes then fit 64 bits.
inline constexpr int kMaxElementBits = 56;

bool has_elements(const View& view);

/// For these two, no size is negative.
bool has_too_many_elements(const View& view);
bool reaches_too_far(const View& view);

/// Two axes, perhaps the same one twice, along which a view comes back to an address.
struct Collision {
  int axis;
  int other;
};

/// Like Footprint::overlaps(), it finds only what is certain, and takes a view within the limits.
std::optional<Collision> find_collision(const View& view);

struct Footprint {
  /// Of a view with elements.
  static Footprint of(const View& view);

  /// Views that interleave, such as the thirds of a packed projection, do not overlap.
  bool overlaps(const Footprint& other) const;

  bool operator==(const Footprint&) const = default;

  std::uintptr_t first;  ///< The address of element 0.
  std::uintptr_t begin;
  std::uintptr_t end;
  bool solid;      ///< Whether the elements fill [begin, end).
  uint64_t order;  ///< A digest of the strides, which tells a view from its transpose.
};

}  // namespace attention_grid
