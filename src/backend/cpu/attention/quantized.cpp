#include "backend/cpu/attention/quantized.h"

#ifdef AG_INTEGERS
#include "backend/cpu/simd/math.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

constexpr Real kLargestInt = 32766;

/// The 2-norm of a rounded row of q or k. A product of two such rows fits 32 bits.
constexpr Real kRowNorm = 46300;

/// The largest rounded value, and the sum of a query's rounded weights in a block. Their product
/// fits 32 bits, and the errors of both are alike when all weights are.
constexpr Real kValueRange = 4096;
constexpr Real kWeightSum = 524000;

/// Sizes from 1 / kRange to kRange can be squared and multiplied without leaving the normal floats.
constexpr Real kRange = 0x1p60F;

/// Floats from 2^15 on hold an integer from their bit 8 on, so adding one of these rounds a weight
/// down after a shift within [0, 1). The shifts spread evenly, since with one threshold all the
/// small weights of a block could round the same way.
struct Dither {
  Real of[kBlock + 1];

  constexpr Dither() : of() {
    for (int slot = 0; slot <= kBlock; ++slot) {
      of[slot] = 0x1p15F + static_cast<Real>((128 + slot * 157) % 256) / 256;
    }
  }
};

constexpr Dither kDither;

/// The largest magnitude of some rows, a row to a lane, and the sum of a function of the
/// magnitudes.
struct Sizes {
  Vec largest = {};
  Vec total = {};

  /// For rows of q or k, where `total` sums squares. Infinite for a row that is not finite.
  AG_INLINE Vec step() const {
    const Vec step = maximum(largest * (1 / kLargestInt), square_root(total) * (1 / kRowNorm));
    return is_finite(step) ? maximum(step, splat(1 / kRange)) : splat(kInfinity);
  }
};

template <bool Squares>
AG_INLINE Sizes sizes_of(Tile rows, int columns) {
  Vec largest[kLanes];
  Vec total[kLanes];
  for (int row = 0; row < kLanes; ++row) {
    Sizes sizes;
    for (int c = 0; c < columns; c += kLanes) {
      const Vec x = abs(load(rows[row] + c));
      sizes = {maximum(sizes.largest, x), Squares ? fma(x, x, sizes.total) : x + sizes.total};
    }
    largest[row] = sizes.largest;
    total[row] = sizes.total;
  }
  return {reduce_each(largest, [](Vec a, Vec b) { return maximum(a, b); }), sum_each(total)};
}

AG_INLINE Real largest_of(const Real* numbers, int count) {
  Vec lanes = {};
  for (int i = 0; i < count; i += kLanes) lanes = maximum(lanes, load(numbers + i));
  Real largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = greater(largest, lanes[lane]);
  return largest;
}

AG_INLINE void clear_spare_rows(Tile tile, int count) {
  fill(tile[count], (round_up(count, kLanes) - count) * tile.stride, 0);
}

/// Rounding a row of q and one of k leaves an error of sqrt(2 / 12) * kRowNorm * their steps in the
/// product, in the root mean square. In a logit it may be half an ulp of 1, in bf16 or else in
/// fp16.
Real most_steps(const Problem& problem) {
  const double allowed = problem.q.dtype == DType::bf16 ? 0x1p-8 : 0x1p-11;
  const double error = 0.41 * kRowNorm * __builtin_fabs(problem.mods.scale);
  return static_cast<Real>(allowed / greater(error, 1.0 / kRange));
}

}  // namespace

bool Quantized::suits(const Problem& problem) {
  // Rounding a block must pay, and with few channels the softmax takes most of the time.
  constexpr int kFewestQueries = 64;
  constexpr int kFewestChannels = 32;
  return problem.may_quantize && HeadGroups(problem).members >= kFewestQueries &&
         problem.plan.keys >= kFewestQueries &&
         lesser(problem.head_dim, problem.value_dim) >= kFewestChannels && integer_products_gain();
}

Quantized::Quantized(Arena& arena, const Problem& problem, int max_panels)
    : Tiled(arena, problem, max_panels),
      depth_(ceil_div(problem.head_dim, 2)),
      most_steps_(most_steps(problem)),
      query_steps_(arena.take<QuerySteps>(max_panels)),
      query_pairs_(arena.panel(int64_t{max_panels} * depth_)),
      key_pairs_(arena.tile(kBlock, depth_)),
      value_pairs_(arena.tile(kBlock / 2, value_dim_)),
      weight_pairs_(arena.panel(kBlock / 2)),
      logits_(arena.panel(kBlock + 2)) {}

void Quantized::start(const Panel* panels, int count) {
  Tiled::start(panels, count);
  for (int i = 0; i < count; ++i) {
    for (int lane = 0; lane < panels[i].lanes; lane += kLanes) {
      const Tile q = queries_of(i).from(0, lane);
      Sizes sizes;
      for (int c = 0; c < problem_.head_dim; ++c) {
        const Vec x = abs(load(q[c]));
        sizes = {maximum(sizes.largest, x), fma(x, x, sizes.total)};
      }
      store(query_steps_[i].of + lane, sizes.step());
      const Vec factor = 1 / sizes.step();
      for (int c = 0; c < depth_; ++c) {
        store(query_pairs_of(i)[c] + lane,
              pair_int16(to_int16(load(q[c]), factor), to_int16(load(q[c + depth_]), factor)));
      }
    }
    query_steps_[i].largest = largest_of(query_steps_[i].of, panels[i].lanes);
  }
}

void Quantized::load_block(Keys& keys, const HeadGroup& head_group) {
  Tiled::load_block(keys, head_group);
  round_keys(keys.count());
  round_values(keys.count());
}

void Quantized::round_keys(int count) {
  clear_spare_rows(k_, count);
  for (int first = 0; first < count; first += kLanes) {
    const Vec steps = sizes_of<true>(k_.from(first), head_dim_).step();
    store(key_steps_ + first, steps);
    const Vec factors = 1 / steps;
    for (int row = 0; row < kLanes; ++row) {
      const Real* k = k_[first + row];
      const Vec factor = splat(factors[row]);
      for (int c = 0; c < depth_; c += kLanes) {
        store(key_pairs_[first + row] + c,
              pair_int16(to_int16(load(k + c), factor), to_int16(load(k + c + depth_), factor)));
      }
    }
  }
  largest_key_step_ = largest_of(key_steps_, count);
}

// A row is left out if its size is extreme, or if one channel outweighs all the others together,
// which would then keep too few bits.
void Quantized::round_values(int count) {
  clear_spare_rows(v_, count);
  Ints left_out = {};
  for (int first = 0; first < count; first += kLanes) {
    const auto [largest, total] = sizes_of<false>(v_.from(first), value_dim_);
    const Ints fits = (largest >= 1 / kRange) & (largest <= kRange) & (2 * largest <= total);
    left_out |= ~fits & (largest != 0);
    store(value_steps_ + first, fits ? largest * (1 / kValueRange) : Vec{});
    const Vec factors = fits ? kValueRange / largest : Vec{};
    for (int row = 0; row < kLanes; row += 2) {
      const Tile v = v_.from(first + row);
      for (int c = 0; c < value_dim_; c += kLanes) {
        store(value_pairs_[(first + row) / 2] + c,
              pair_int16(to_int16(load(v[0] + c), splat(factors[row])),
                         to_int16(load(v[1] + c), splat(factors[row + 1]))));
      }
    }
  }
  float_values_ = any(left_out);
  for (int key = 0; key < count && float_values_; ++key) {
    if (value_steps_[key] != 0) fill(v_[key], value_dim_, 0);
  }
}

void Quantized::meet(int panel, const ScoreTile& score_tile, Logits& logits, Softmax& softmax) {
  const int lanes = score_tile.panel.lanes;
  const Tile scores = logits_.from(1);
  multiply_integers(by_rows(key_pairs_.from(score_tile.first())), query_pairs_of(panel), scores,
                    {score_tile.count(), lanes, depth_, score_tile.ahead},
                    {.columns = query_steps_[panel].of, .rows = key_steps_ + score_tile.first()});
  if (query_steps_[panel].largest * largest_key_step_ > most_steps_)
    redo_coarse_scores(panel, score_tile);
  logits.apply(score_tile, scores);
  if (non_finite_) add_non_finite_values(score_tile, scores, sums_of(panel));
  softmax.update(problem_, score_tile, logits.unit(), scores);

  round_weights(score_tile);
  multiply_integers(by_columns(value_pairs_.from(score_tile.first() / 2)), weight_pairs_,
                    sums_of(panel),
                    {problem_.value_dim, lanes,
                     ceil_div(score_tile.first() % 2 + score_tile.count(), 2), score_tile.ahead},
                    {.columns = weight_steps_, .keep = softmax.keep});
  if (float_values_) {
    multiply_add(by_columns(v_.from(score_tile.first())), scores, sums_of(panel),
                 {problem_.value_dim, lanes, score_tile.count()});
  }
}

void Quantized::redo_coarse_scores(int panel, const ScoreTile& score_tile) {
  const QuerySteps& query_steps = query_steps_[panel];
  const Real* key_steps = key_steps_ + score_tile.first();
  Span keys = {0, score_tile.count()};
  const auto is_fine = [&](int key) { return query_steps.largest * key_steps[key] <= most_steps_; };
  while (!keys.empty() && is_fine(keys.begin)) ++keys.begin;
  while (!keys.empty() && is_fine(keys.end - 1)) --keys.end;
  multiply(by_rows(k_.from(score_tile.first() + keys.begin)), queries_of(panel),
           scores_.from(keys.begin),
           {keys.end - keys.begin, score_tile.panel.lanes, problem_.head_dim});
  for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) {
    const Vec steps = load(query_steps.of + lane);
    for (int key = keys.begin; key < keys.end; ++key) {
      Real* score = logits_[1 + key] + lane;
      store(score, steps * key_steps[key] <= most_steps_ ? load(score) : load(scores_[key] + lane));
    }
  }
}

// Each weight is multiplied by its value's step first. A sink, whose weight is large and whose
// value is tiny, then takes no bits from the other keys.
void Quantized::round_weights(const ScoreTile& score_tile) {
  const int odd = score_tile.first() % 2;
  const int count = round_up(odd + score_tile.count(), 2);
  const Real* value_steps = value_steps_ + score_tile.first() - odd;
  const Real* dither = kDither.of + (score_tile.slots.begin - odd) % kBlock;
  fill(logits_[0], kPanel, 0);
  fill(logits_[1 + score_tile.count()], kPanel, 0);
  for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) {
    const Tile weights = logits_.from(1 - odd, lane);
    const auto weight = [=](int key) { return load(weights[key]) * value_steps[key]; };
    // Each sum takes the same keys in the same order, wherever the pairs start.
    Sizes even;
    Sizes other;
    for (int key = 0; key < count; key += 2) {
      const Vec first = weight(key);
      const Vec second = weight(key + 1);
      even = {maximum(even.largest, first), even.total + first};
      other = {maximum(other.largest, second), other.total + second};
    }
    const Vec largest = maximum(maximum(even.largest, other.largest), splat(0x1p-110F));
    const Vec step =
        maximum(largest * (1 / kLargestInt), (even.total + other.total) * (1 / kWeightSum));
    store(weight_steps_ + lane, step);
    const Vec factor = 1 / step;
    const auto rounded = [=](int key) {
      return bit_cast<Words>(fma(weight(key), factor, splat(dither[key])));
    };
#pragma GCC unroll 2
    for (int key = 0; key < count; key += 2) {
      store(weight_pairs_[key / 2] + lane,
            (rounded(key) >> 8 & 0xFFFF) | (rounded(key + 1) << 8 & 0xFFFF0000));
    }
  }
}

}  // namespace attention_grid::cpu::AG_TARGET
#endif
