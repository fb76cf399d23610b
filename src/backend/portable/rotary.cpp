// The rotary embedding pair by pair. The CPU has a vector kernel for all but double precision.
#include <type_traits>

#include "backend/portable/policy.h"
#include "core/reals.h"
#include "problem/rotary/rotation.h"

namespace attention_grid::AG_BACKEND {
namespace {

/// Turns one pair of one token in every head, or copies a channel that is not rotated.
template <class Real>
struct RotatePair {
  Rotation r;

  AG_INLINE void operator()(int64_t token, int64_t column) const {
    const int64_t b = token / r.extents.rows;
    const int64_t i = token - b * r.extents.rows;
    if (column >= r.pairs) {
      for (int64_t h = 0, c = column + r.pairs; h < r.extents.heads; ++h) {
        store_real(r.out, r.out.offset(b, h, i, c), load_real<Real>(r.x, r.x.offset(b, h, i, c)));
      }
      return;
    }
    const auto [whole, fraction] = r.position<Real>(b, i);
    const Phase step = r.steps[column];
    const Real turns = turns_of<Real>(whole * step) + fraction * turns_of<Real>(step);
    auto angle =
        r.tables.rows > 0 ? r.tables.at<Real>(whole, column) : cosine_and_sine<Real>(turns);
    angle.cosine *= static_cast<Real>(r.magnitude);
    angle.sine *= static_cast<Real>(r.magnitude);
    const int32_t c = r.first_channel(static_cast<int32_t>(column));
    for (int64_t h = 0; h < r.extents.heads; ++h) {
      const Real x = load_real<Real>(r.x, r.x.offset(b, h, i, c));
      const Real y = load_real<Real>(r.x, r.x.offset(b, h, i, c + r.gap()));
      store_real(r.out, r.out.offset(b, h, i, c), x * angle.cosine - y * angle.sine);
      store_real(r.out, r.out.offset(b, h, i, c + r.gap()), y * angle.cosine + x * angle.sine);
    }
  }
};

void rotate(const Rotation& r, Call& call) {
  const Extents& e = r.extents;
  using Real = std::conditional_t<Policy::kOnHost, double, float>;
  Policy(call).for_each(e.batch * e.rows, e.columns - r.pairs, 200.0 + 50.0 * e.heads,
                        RotatePair<Real>{r});
}

}  // namespace

template <>
RotaryKernels kernels() {
  return {rotate};
}

}  // namespace attention_grid::AG_BACKEND
