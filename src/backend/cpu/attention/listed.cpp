#include "backend/cpu/attention/listed.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// A register block of the second product has so many heads and columns.
constexpr int kHeads = 4;
constexpr int kColumns = kStripVectors * kLanes;

/// The values of so many keys stay in the first-level cache while all heads read them.
constexpr int kValueKeys = 48;

}  // namespace

bool Listed::suits(const Problem& p) {
  return kPair == 1 && HeadGroups(p).fold <= lesser(16, kPanel) && !p.mods.can_hide() &&
         p.q.dtype == kRealDType && p.kv.is_stored_as(kRealDType) && !p.kv.is_paged() &&
         p.kv.k.column == 1 && p.kv.v.column == 1 && p.head_dim > 0 && p.value_dim > 0 &&
         p.head_dim % kLanes == 0 && p.value_dim % kColumns == 0;
}

Listed::Listed(Arena& arena, const Problem& problem, int /*max_panels*/)
    : problem_(problem),
      queries_(arena.panel(problem.head_dim)),
      sums_(arena.tile(kPanel, problem.value_dim)),
      scores_(arena.panel(kBlock + kKeys)),
      rows_(arena.tile(kPanel, problem.head_dim)) {}

void Listed::start(const Panel* panels, int /*count*/) {
  const int lanes = panels[0].lanes;
  int64_t offsets[kPanel];
  panels[0].offsets(problem_.q, offsets);
  load_rows({problem_.q, offsets, lanes, problem_.head_dim}, rows_);
  queries_.stride = scores_.stride = lanes;
  transpose(rows_, queries_, lanes, problem_.head_dim);
  fill(sums_.data, round_up(panels[0].count, kHeads) * sums_.stride, 0);
}

void Listed::find_rows(const ScoreTile& score_tile) {
  const HeadGroup& head_group = score_tile.panel.head_group;
  const Plan& plan = problem_.plan;
  const int32_t* list = plan.key_rows.at(head_group.b, head_group.head) +
                        int64_t{score_tile.panel.slot[0]} * plan.selection.list_length;
  const Strided k = problem_.kv.k;
  const Strided v = problem_.kv.v;
  for (int i = 0; i < round_up(score_tile.count(), kKeys) + kKeys; ++i) {
    const int32_t row =
        list[lesser(score_tile.slots.begin + i, score_tile.panel.reach.near.end - 1)];
    k_[i] = k.at<Real>(head_group.b, head_group.kv_head, row);
    v_[i] = v.at<Real>(head_group.b, head_group.kv_head, row);
  }
}

// It fetches the next strip's keys and this strip's values in step with the arithmetic.
void Listed::score(int keys, int lane) {
  const int width = problem_.head_dim;
  const int value_dim = problem_.value_dim;
  const Tile queries = queries_.from(0, lane);
  for (int key = 0; key < keys; key += kKeys) {
    const Real* rows[kKeys];
    Vec sums[kKeys] = {};
#pragma GCC unroll 8
    for (int i = 0; i < kKeys; ++i) rows[i] = k_[key + i];
    const Real* q = queries.data;
    for (int first = 0; first < width; first += kLanes) {
#pragma GCC unroll 8
      for (int i = 0; i < kKeys; ++i) {
        __builtin_prefetch(k_[key + kKeys + i] + first);
        if (first < value_dim) prefetch(reinterpret_cast<intptr_t>(v_[key + i] + first));
      }
#pragma GCC unroll 16
      for (int d = 0; d < kLanes; ++d, q += queries.stride) {
        const Vec right = in_register(load(q));
#pragma GCC unroll 8
        for (int i = 0; i < kKeys; ++i) sums[i] = fma(splat(rows[i][d]), right, sums[i]);
      }
#pragma GCC unroll 8
      for (const Real*& row : rows) row += kLanes;
    }
#pragma GCC unroll 8
    for (int i = 0; i < kKeys; ++i) store(scores_[key + i] + lane, sums[i]);
  }
}

void Listed::weigh(Span keys, int head, int column) {
  Vec sums[kHeads][kStripVectors] = {};
  const Tile weights = scores_.from(0, head);
#pragma GCC unroll 2
  for (int key = keys.begin; key < keys.end; ++key) {
    Vec values[kStripVectors];
#pragma GCC unroll 4
    for (int i = 0; i < kStripVectors; ++i)
      values[i] = in_register(load(v_[key] + column + i * kLanes));
#pragma GCC unroll 4
    for (int h = 0; h < kHeads; ++h) {
      const Vec weight = splat(weights[key][h]);
#pragma GCC unroll 4
      for (int i = 0; i < kStripVectors; ++i) sums[h][i] = fma(weight, values[i], sums[h][i]);
    }
  }
  const Tile to = sums_.from(head, column);
#pragma GCC unroll 4
  for (int h = 0; h < kHeads; ++h) {
#pragma GCC unroll 4
    for (int i = 0; i < kStripVectors; ++i)
      store(to[h] + i * kLanes, load(to[h] + i * kLanes) + sums[h][i]);
  }
}

void Listed::meet(int /*panel*/, const ScoreTile& score_tile, Logits& logits, Softmax& softmax) {
  const int heads = score_tile.panel.count;
  find_rows(score_tile);
  for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) score(score_tile.count(), lane);
  logits.apply(score_tile, scores_);
  softmax.update(problem_, score_tile, logits.unit(), scores_);
  for (int head = 0; head < heads && score_tile.slots.begin > 0; ++head) {
    mix_rows(sums_[head], softmax.keep[head], sums_[head], 0, kZeros[0], problem_.value_dim);
  }
  for (int key = 0; key < score_tile.count(); key += kValueKeys) {
    for (int column = 0; column < problem_.value_dim; column += kColumns) {
      for (int head = 0; head < heads; head += kHeads)
        weigh({key, lesser(key + kValueKeys, score_tile.count())}, head, column);
    }
  }
}

}  // namespace attention_grid::cpu::AG_TARGET
