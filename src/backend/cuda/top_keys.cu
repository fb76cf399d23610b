// top_keys as two plain kernels: a thread for each score, then a block for each query. They take so
// many queries at a time that the scores fit in a buffer of fixed size.
#include "backend/backend.h"
#include "backend/cuda/policy.h"
#include "core/reals.h"
#include "problem/top_keys/problem.h"

namespace attention_grid::cuda {
namespace {

constexpr int64_t kMostScores = 1 << 24;

/// The queries from `first` on, counted through the batch, and a rank for each of their keys: an
/// integer in the order of the scores, in which a NaN is highest and a hidden key is 0.
struct Ranks {
  TopKeysProblem p;
  int64_t first;
  uint32_t* ranks;
};

struct WriteRanks : Ranks {
  AG_DEVICE void operator()(int64_t index, int64_t key) const {
    const int64_t b = (first + index) / p.queries;
    const auto row = static_cast<int32_t>((first + index) % p.queries);
    const bool shown = key < p.reach(row) && (!p.key_mask || p.key_mask.flag(b, 0, 0, key));
    ranks[index * p.keys + key] = shown ? rank_of(score(b, row, key)) : 0;
  }

  // relu(scale * x) is |scale| * relu(x) or relu(-x), and that factor changes no order.
  AG_DEVICE float score(int64_t b, int32_t row, int64_t key) const {
    const float sign = p.scale == 0 ? 0.0F : p.scale < 0 ? -1.0F : 1.0F;
    float sum = 0;
    for (int32_t h = 0; h < p.heads; ++h) {
      float x = 0;
      for (int32_t d = 0; d < p.head_dim; ++d) {
        x += load_real<float>(p.q, p.q.offset(b, h, row, d)) *
             load_real<float>(p.k, p.k.offset(b, 0, key, d));
      }
      x *= sign;
      sum += (x < 0 ? 0 : x) * *p.weights.at<float>(b, h, row);
    }
    return sum;
  }

  AG_DEVICE static uint32_t rank_of(float score) {
    constexpr uint32_t kSign = 0x80000000;
    const uint32_t magnitude = bits_of_float(score) & ~kSign;
    if (magnitude > 0x7F800000) return ~0U;
    return score < 0 ? kSign - magnitude : kSign + magnitude;
  }
};

struct KeepBest : Ranks {
  AG_DEVICE void operator()(const BlockTeam& team, int64_t index) const {
    const int64_t b = (first + index) / p.queries;
    const auto row = static_cast<int32_t>((first + index) % p.queries);
    const uint32_t* own = ranks + index * p.keys;
    const int32_t reach = p.reach(row);

    // The highest rank that top_k keys reach, or 0, bit by bit.
    uint32_t bar = 0;
    for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
      int32_t count = 0;
      in_turns(team, 0, reach, [&](int32_t key) { count += own[key] >= (bar | bit) ? 1 : 0; });
      if (team_sum(team, count) >= p.top_k) bar |= bit;
    }

    struct Counts {
      int32_t above;
      int32_t ties;
    };
    const int32_t begin = run_start(team, team.member(), reach);
    const int32_t end = run_start(team, team.member() + 1, reach);
    Counts counts{};
    for (int32_t key = begin; key < end; ++key) {
      counts = {counts.above + (own[key] > bar ? 1 : 0), counts.ties + (own[key] == bar ? 1 : 0)};
    }
    const Scanned<Counts> sums = team.scan(counts, Counts{}, [](Counts x, Counts y) {
      return Counts{x.above + y.above, x.ties + y.ties};
    });
    const int32_t kept_ties = bar == 0 ? 0 : p.top_k - sums.total.above;
    int32_t ties = sums.before.ties;
    int32_t place = sums.before.above + lesser(ties, kept_ties);
    for (int32_t key = begin; key < end; ++key) {
      if (own[key] > bar || (own[key] == bar && ties++ < kept_ties))
        *p.indices.at<int32_t>(b, 0, row, place++) = key;
    }
    in_turns(team, sums.total.above + kept_ties, p.top_k,
             [&](int32_t i) { *p.indices.at<int32_t>(b, 0, row, i) = -1; });
  }
};

void top_keys(const TopKeysProblem& p, Call& call) {
  const int64_t queries = p.batch * p.queries;
  const int64_t step = clamped<int64_t>(kMostScores / greater(p.keys, 1), 1, queries);
  auto* ranks = call.allocate<uint32_t>(step * p.keys);
  Policy policy(call);
  for (int64_t first = 0; first < queries; first += step) {
    const int64_t count = lesser(step, queries - first);
    policy.for_each(count, p.keys, 0, WriteRanks{{p, first, ranks}});
    policy.for_each_team(count, p.keys, 0, KeepBest{{p, first, ranks}});
  }
}

}  // namespace

template <>
TopKeysKernels kernels() {
  return {top_keys};
}

}  // namespace attention_grid::cuda
