#include "backend/cpu/attention/listed.h"

#include "backend/cpu/tile/pairs.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// What the products read.
constexpr DType kDType = kPair == 2 ? DType::bf16 : kRealDType;
constexpr int64_t kElementBytes = sizeof(Real) / kPair;

/// A register block of the second product has so many heads and vectors of columns.
constexpr int kHeads = 4 * kPair;
constexpr int kVectors = kStripVectors / kPair;
constexpr int kColumns = kVectors * kLanes;

/// The values of so many keys stay in the first-level cache while all heads read them.
constexpr int kValueKeys = 48 * kPair;

/// The right operand of one step of the second product, from kPair rows.
AG_INLINE void load_values(const char* const* rows, int64_t byte, Vec (&values)[kVectors]) {
#ifdef AG_PAIRS
  static_assert(kVectors == 2);
  const auto even = load<Shorts>(rows[0] + byte);
  const auto odd = load<Shorts>(rows[1] + byte);
  values[0] = interleave<0>(even, odd);
  values[1] = interleave<1>(even, odd);
#else
#pragma GCC unroll 4
  for (int i = 0; i < kVectors; ++i) values[i] = in_register(load(rows[0] + byte + i * sizeof(Vec)));
#endif
}

}  // namespace

bool Listed::suits(const Problem& p) {
  return HeadGroups(p).fold <= lesser(16, kPanel) && !p.mods.can_hide() && p.q.dtype == kDType &&
         p.kv.is_stored_as(kDType) && !p.kv.is_paged() && p.kv.k.column == 1 &&
         p.kv.v.column == 1 && p.head_dim > 0 && p.value_dim > 0 &&
         p.head_dim % (kLanes * kPair) == 0 && p.value_dim % kColumns == 0;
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
  load_column_pairs({problem_.q, offsets, lanes, problem_.head_dim}, rows_);
  queries_.stride = scores_.stride = lanes;
  transpose(rows_, queries_, lanes, problem_.head_dim / kPair);
  fill(sums_.data, round_up(panels[0].count, kHeads) * sums_.stride, 0);
}

void Listed::find_rows(const ScoreTile& score_tile) {
  const HeadGroup& head_group = score_tile.panel.head_group;
  const Plan& plan = problem_.plan;
  const int32_t* list = plan.key_rows.at(head_group.b, head_group.head) +
                        int64_t{score_tile.panel.slot[0]} * plan.selection.list_length;
  const Strided k = problem_.kv.k;
  const Strided v = problem_.kv.v;
  const char* first_k = static_cast<char*>(k.data) + k.offset(head_group.b, head_group.kv_head) * kElementBytes;
  const char* first_v = static_cast<char*>(v.data) + v.offset(head_group.b, head_group.kv_head) * kElementBytes;
  const int32_t begin = score_tile.slots.begin;
  const int32_t last = score_tile.panel.reach.near.end - 1;
  for (int i = 0, count = round_up(score_tile.count(), kKeys) + kKeys; i < count; ++i) {
    const int32_t row = list[lesser(begin + i, last)];
    k_[i] = first_k + row * k.row * kElementBytes;
    v_[i] = first_v + row * v.row * kElementBytes;
  }
  v_[score_tile.count()] = reinterpret_cast<const char*>(kZeros.data);  // Completes the last pair.
}

// It fetches the next strip's keys and this strip's values in step with the arithmetic.
void Listed::score(int keys, int lane) {
  const int64_t key_bytes = problem_.head_dim * kElementBytes;
  const int64_t value_bytes = problem_.value_dim * kElementBytes;
  const Tile queries = queries_.from(0, lane);
  for (int key = 0; key < keys; key += kKeys) {
    Vec sums[kKeys] = {};
    const Real* q = queries.data;
    for (int64_t first = 0; first < key_bytes; first += sizeof(Vec)) {
      const char* rows[kKeys];
#pragma GCC unroll 12
      for (int i = 0; i < kKeys; ++i) {
        __builtin_prefetch(k_[key + kKeys + i] + first);
        if (first < value_bytes) prefetch(reinterpret_cast<intptr_t>(v_[key + i] + first));
      }
#pragma GCC unroll 12
      for (int i = 0; i < kKeys; ++i) rows[i] = k_[key + i] + first;
#pragma GCC unroll 16
      for (int d = 0; d < kLanes; ++d, q += queries.stride) {
        const Vec right = in_register(load(q));
#pragma GCC unroll 12
        for (int i = 0; i < kKeys; ++i)
          sums[i] = dot_step(broadcast(rows[i] + d * sizeof(Real)), right, sums[i]);
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kKeys; ++i) store(scores_[key + i] + lane, sums[i]);
  }
}

void Listed::weigh(Span keys, int head, int column) {
  Vec sums[kHeads][kVectors] = {};
  const int64_t stride = scores_.stride;
  const Real* weights = scores_[keys.begin / kPair] + head;
#pragma GCC unroll 2
  for (int key = keys.begin; key < keys.end; key += kPair, weights += stride) {
    Vec values[kVectors];
    load_values(v_ + key, column * kElementBytes, values);
#pragma GCC unroll 8
    for (int h = 0; h < kHeads; ++h) {
      const Vec weight = broadcast(weights + h);
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) sums[h][i] = dot_step(weight, values[i], sums[h][i]);
    }
  }
  store_block(sums, sums_.from(head, column),
              [](const Real* old, int, int, Vec sum) { return load(old) + sum; });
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
  pair_rows(scores_, scores_, score_tile.count(), score_tile.panel.lanes);
  for (int key = 0; key < score_tile.count(); key += kValueKeys) {
    for (int column = 0; column < problem_.value_dim; column += kColumns) {
      for (int head = 0; head < heads; head += kHeads)
        weigh({key, lesser(key + kValueKeys, score_tile.count())}, head, column);
    }
  }
}

}  // namespace attention_grid::cpu::AG_TARGET
