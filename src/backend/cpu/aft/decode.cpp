#include "backend/cpu/aft/entry.h"
#include "backend/cpu/aft/tiling.h"
#include "backend/cpu/tile/rows.h"

namespace attention_grid::cpu::AG_TARGET::aft {
namespace {

/// One vector of a sequence's channels.
struct Lanes {
  using Number = Real;
  using Value = Vec;
  static constexpr Real kLowest = aft::kLowest;

  Block block;
  Exponential exp;

  AG_INLINE bool is_vector(const Strided& x) const {
    return x.dtype == kRealDType && x.column == 1 && block.channels == kLanes;
  }

  AG_INLINE Vec read(const Strided& x, int32_t row) const {
    if (is_vector(x)) return load(x.at<Real>(block.b, 0, row, block.first));
    const int64_t offset = x.offset(block.b, 0, row);
    Real lanes[kLanes];
    load_rows({x, &offset, 1, block.channels, block.first}, {lanes, 0});
    return load(lanes);
  }

  AG_INLINE void write(const Strided& x, int32_t row, Vec value) const {
    if (is_vector(x)) return store(x.at<Real>(block.b, 0, row, block.first), value);
    const int64_t offset = x.offset(block.b, 0, row);
    Real lanes[kLanes];
    store(lanes, value);
    store_rows({lanes, 0}, {x, &offset, 1, block.channels, block.first});
  }
};

}  // namespace

void decode(const AftProblem& p, const AftStates& states, Call& call) {
  constexpr int32_t kRun = 64;
  const int64_t runs = ceil_div(p.channels, kRun);
  const double cost = 30.0 * p.batch * p.channels * (p.length + 1) * (p.origin + 1);
  call.for_each(call.workers_for(p.batch * runs, cost), p.batch * runs, [&](int, int64_t task) {
    [[maybe_unused]] const FlushToZero flush;
    const int64_t b = task / runs;
    const auto first = static_cast<int32_t>(task % runs * kRun);
    for (int32_t c = first; c < lesser(first + kRun, p.channels); c += kLanes) {
      aft_decode_lanes(p, states, b, Lanes{{b, c, lesser(kLanes, p.channels - c)}, Exponential()});
    }
  });
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
