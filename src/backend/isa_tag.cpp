#include "backend/isa_tag.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/isa.h"
#include "core/chunk.h"
#include "core/scratch.h"

namespace attention_grid {
namespace {

constexpr unsigned kNumberBits = 3;

/// Calls `visit(bits, sign)` with the bits of each sum, which it may change, and the mask of their
/// sign, until it returns false, which leaves that one unwritten. It skips NaN, whose sign means
/// nothing.
template <class Visit>
void for_each_sum(const Strided& stats, Extents extents, const Visit& visit) {
  const auto run = [&]<class Real, class Bits>() {
    for (int64_t row = 0; row < extents.row_count(); ++row) {
      Real& sum = static_cast<Real*>(stats.data)[RowIndex(extents, row).in(stats, 1)];
      if (std::isnan(sum)) continue;
      uint64_t bits = std::bit_cast<Bits>(sum);
      if (!visit(bits, uint64_t{std::bit_cast<Bits>(-Real{0})})) return;
      sum = std::bit_cast<Real>(static_cast<Bits>(bits));
    }
  };
  if (stats.dtype == DType::f64) return run.template operator()<double, uint64_t>();
  run.template operator()<float, uint32_t>();
}

/// Returns whether `stats` has tags.
bool switch_to_writer(const Strided& stats, Extents extents, Call& call) {
  if (!stats || !call.on_host()) return false;
  bool tagged = false;
  call.set_isa(initial_isa());
  for_each_sum(stats, extents, [&](uint64_t bits, uint64_t sign) {
    tagged = (bits & sign) != 0 && (bits & kNumberBits) < supported_isas().size();
    if (tagged) call.set_isa(supported_isas()[bits & kNumberBits]);
    return false;
  });
  return tagged;
}

void remove_tags(const Strided& stats, Extents extents) {
  for_each_sum(stats, extents, [](uint64_t& bits, uint64_t sign) {
    bits &= ~(sign | kNumberBits);
    return true;
  });
}

}  // namespace

void tag_isa(const Strided& stats, Extents extents, const Call& call) {
  if (!stats || !call.on_host() || call.isa() == initial_isa()) return;
  const auto number = std::ranges::find(supported_isas(), call.isa()) - supported_isas().begin();
  for_each_sum(stats, extents, [number](uint64_t& bits, uint64_t sign) {
    const uint64_t rounded = (bits + 2) & ~uint64_t{kNumberBits};
    bits = sign | rounded | static_cast<uint64_t>(number);
    return true;
  });
}

Strided follow_isa(const Strided& stats, Extents extents, Call& call) {
  if (!switch_to_writer(stats, extents, call)) return stats;
  const Strided copy = allocate_tensor(stats.dtype, extents, call);
  const int size = size_of(stats.dtype);
  for (int64_t row = 0; row < extents.row_count(); ++row) {
    const RowIndex at(extents, row);
    for (int64_t column = 0; column < extents.columns; ++column) {
      std::copy_n(static_cast<const char*>(stats.data) + at.in(stats, column) * size, size,
                  static_cast<char*>(copy.data) + at.in(copy, column) * size);
    }
  }
  remove_tags(copy, extents);
  return copy;
}

void resume_isa(const Strided& stats, Extents extents, Call& call) {
  if (switch_to_writer(stats, extents, call)) remove_tags(stats, extents);
}

}  // namespace attention_grid
