#include "backend/cpu/attention/logits.h"

#include "backend/cpu/attention/entries.h"
#include "backend/cpu/simd/math.h"
#include "backend/cpu/stats.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// The key's position less the query's.
AG_INLINE Ints distance(const ScoreTile& score_tile, int key, int lane) {
  return score_tile.keys.row[score_tile.first() + key] -
         load<Ints>(score_tile.panel.position + lane);
}

/// Whether all queries of the panel share a row of such a tensor, as they do of a padding mask.
AG_INLINE bool is_one_row(const Panel& panel, const Strided& tensor) {
  return tensor.row == 0 && (tensor.head == 0 || panel.head_group.fold == 1);
}

/// The entry of the relative bias that the whole score tile reads, or -1 if it reads several.
int common_bin(const ScoreTile& score_tile, int32_t radius) {
  Span rows = {kMaxLength, -kMaxLength};
  Span positions = rows;
  for (int key = 0; key < score_tile.count(); ++key) {
    const int32_t row = score_tile.keys.row[score_tile.first() + key];
    rows = {lesser(rows.begin, row), greater(rows.end, row)};
  }
  for (int lane = 0; lane < score_tile.panel.count; ++lane) {
    const auto position = static_cast<int32_t>(score_tile.panel.position[lane]);
    positions = {lesser(positions.begin, position), greater(positions.end, position)};
  }
  if (rows.end - positions.begin <= -radius) return 0;
  return rows.begin - positions.end >= radius ? 2 * radius : -1;
}

AG_INLINE Ints bins_of(const ScoreTile& score_tile, int key, int lane, Int radius) {
  Ints d = distance(score_tile, key, lane);
  d = d < -radius ? Ints{} - radius : d;
  return (d > radius ? Ints{} + radius : d) + radius;
}

/// A bias of -inf hides the key even when its product is NaN.
AG_INLINE void add_or_hide(Real* score, Vec bias) {
  store(score, bias == -kInfinity ? bias : load(score) + bias);
}

}  // namespace

/// A tile as ScoreMods works on it.
struct Logits::Scores {
  using Value = Vec;

  Logits& logits;
  const ScoreTile& score_tile;
  Tile tile;

  AG_INLINE static Vec splat(Real x) { return AG_TARGET::splat(x); }
  AG_INLINE static Vec multiply(Vec a, Vec b) { return a * b; }
  AG_INLINE static Vec fma(Vec a, Vec b, Vec c) { return AG_TARGET::fma(a, b, c); }
  AG_INLINE static Vec abs(Vec x) { return AG_TARGET::abs(x); }
  AG_INLINE static Vec tanh(Vec x) { return AG_TARGET::tanh(x); }

  AG_INLINE void map(const auto& f) const {
    score_tile.for_each(
        [f, x = tile](int key, int lane) { store(x[key] + lane, f(load(x[key] + lane))); });
  }

  AG_INLINE void map_saving(const auto& f) const {
    score_tile.for_each([f, x = tile, saved = logits.saved_](int key, int lane) {
      Vec kept;
      store(x[key] + lane, f(load(x[key] + lane), kept));
      store(saved[key] + lane, kept);
    });
  }

  AG_INLINE void map_by_distance(const Strided& per_head, const auto& f) const {
    Real entries[kPanel];
    for (int lane = 0; lane < score_tile.panel.lanes; ++lane) {
      entries[lane] =
          *per_head.at<Real>(score_tile.panel.head_group.b, score_tile.panel.head[lane]);
    }
    score_tile.for_each([f, &score_tile = score_tile, x = tile, &entries](int key, int lane) {
      const Vec apart = __builtin_convertvector(distance(score_tile, key, lane), Vec);
      store(x[key] + lane, f(load(x[key] + lane), load(entries + lane), apart));
    });
  }

  AG_INLINE void add_relative_bias(const ScoreMods& /*mods*/) const {
    logits.add_relative_bias(score_tile, tile);
  }

  AG_INLINE void add_bias(const Strided& /*bias*/) const { logits.add_bias(score_tile, tile); }

  AG_INLINE void chain(const auto& f) const {
    score_tile.for_each([f, x = tile, saved = logits.saved_](int key, int lane) {
      const Vec g = load(x[key] + lane);
      store(x[key] + lane, g == 0 ? g : g * f(load(saved[key] + lane)));
    });
  }
};

Logits::Logits(Arena& arena, const Problem& problem)
    : problem_(problem),
      constants_(problem.mods.constants<Real>()),
      unit_(static_cast<Real>(logit_unit(problem))),
      bias_rows_(arena.tile(kPanel, kBlock)),
      bias_(arena.panel(kBlock)) {
  if (problem.mods.saves()) saved_ = arena.panel(kBlock);
}

bool Logits::apply(const ScoreTile& score_tile, Tile scores) {
  const Problem& p = problem_;
  if (!leaves_scale(p.mods)) p.mods.apply(constants_, Scores{*this, score_tile, scores});
  if (p.plan.span_words != 0) {
    hide_by_span_words(score_tile, scores);
    return true;
  }
  const bool outside = hide_outside_spans(score_tile, scores);
  const bool unset = p.plan.cells && hide_unset_bits(score_tile, scores);
  return outside || unset || p.mods.can_hide();
}

void Logits::add_bias(const ScoreTile& score_tile, Tile scores) {
  int64_t offsets[kPanel];
  if (is_one_row(score_tile.panel, problem_.mods.bias)) {
    load_rows(entries(score_tile, problem_.mods.bias, offsets, 1), bias_rows_);
    return score_tile.for_each([scores, bias = bias_rows_[0]](int key, int lane) {
      add_or_hide(scores[key] + lane, splat(bias[key]));
    });
  }
  load_rows(entries(score_tile, problem_.mods.bias, offsets, score_tile.panel.lanes), bias_rows_);
  transpose(bias_rows_, bias_, score_tile.panel.lanes, score_tile.count());
  score_tile.for_each([scores, bias = bias_](int key, int lane) {
    add_or_hide(scores[key] + lane, load(bias[key] + lane));
  });
}

bool Logits::can_pack(const ScoreTile& score_tile) const {
  const Problem& p = problem_;
  const Span common = score_tile.panel.common.near;
  if (p.plan.cells || score_tile.slots.begin < common.begin || common.end < score_tile.slots.end)
    return false;
  if (!p.mods.bias) return leaves_scale(p.mods);
  return score_tile.panel.count == 1 && p.mods.is_affine();
}

bool Logits::apply_packed(const ScoreTile& score_tile, Real* scores) {
  if (!problem_.mods.bias) return false;
  int64_t offsets[kPanel];
  load_rows(entries(score_tile, problem_.mods.bias, offsets, 1), bias_rows_);
  const Real scale = constants_.scale;
  for (int key = 0; key < score_tile.count(); key += kLanes) {
    store(scores + key, load(scores + key) * scale);
    add_or_hide(scores + key, load(bias_rows_[0] + key));
  }
  return true;
}

void Logits::add_relative_bias(const ScoreTile& score_tile, Tile scores) const {
  const Strided table = problem_.mods.relative_bias;
  const int32_t radius = problem_.mods.radius;
  const int common = common_bin(score_tile, radius);
  for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) {
    const auto gather = [&](Ints bins) {
      Vec bias = {};
      for (int i = 0; i < kLanes; ++i)
        bias[i] = *table.at<Real>(0, score_tile.panel.head[lane + i], 0, bins[i]);
      return bias;
    };
    const Vec far = gather(Ints{} + greater(common, 0));
    for (int key = 0; key < score_tile.count(); ++key) {
      add_or_hide(scores[key] + lane,
                  common >= 0 ? far : gather(bins_of(score_tile, key, lane, radius)));
    }
  }
}

bool Logits::hide_outside_spans(const ScoreTile& score_tile, Tile scores) const {
  const Panel& panel = score_tile.panel;
  const auto hide = [&](Span slots) {
    for (int lane = 0; lane < panel.lanes; lane += kLanes) {
      const auto begin = load<Ints>(panel.near_begin + lane);
      const auto end = load<Ints>(panel.near_end + lane);
      const auto fixed_begin = load<Ints>(panel.fixed_begin + lane);
      const auto fixed_end = load<Ints>(panel.fixed_end + lane);
      Real* score = scores[slots.begin - score_tile.slots.begin] + lane;
      for (Int slot = slots.begin; slot < slots.end; ++slot, score += scores.stride) {
        const Ints visible =
            ((begin <= slot) & (slot < end)) | ((fixed_begin <= slot) & (slot < fixed_end));
        store(score, visible ? load(score) : splat(-kInfinity));
      }
    }
    return !slots.empty();
  };
  const Span rest = {panel.common.fixed.holds(score_tile.slots.begin)
                         ? lesser(panel.common.fixed.end, score_tile.slots.end)
                         : score_tile.slots.begin,
                     score_tile.slots.end};
  const Span inside = overlap(rest, panel.common.near);
  if (inside.empty()) return hide(rest);
  const bool before = hide({rest.begin, inside.begin});
  return hide({inside.end, rest.end}) || before;
}

bool Logits::hide_unset_bits(const ScoreTile& score_tile, Tile scores) const {
  const Plan& plan = problem_.plan;
  const Panel& panel = score_tile.panel;
  const HeadGroup& head_group = panel.head_group;
  constexpr int kBits = 8 * sizeof(Int);
  bool hidden = false;
  for (int32_t start = score_tile.slots.begin / kBits * kBits; start < score_tile.slots.end;
       start += kBits) {
    const int32_t cell = start / kCell;
    // A panel is no taller than a cell, so it meets two at most.
    static_assert(kPanel <= kCell);
    if (plan.cell(head_group.b, head_group.head, panel.slot[0] / kCell, cell) == kFullCell &&
        plan.cell(head_group.b, head_group.head, panel.slot[panel.count - 1] / kCell, cell) ==
            kFullCell) {
      continue;
    }
    hidden = true;
    const Span slots = overlap(score_tile.slots, {start, start + kBits});
    for (int lane = 0; lane < panel.lanes; lane += kLanes) {
      Ints bits = {};
      for (int i = 0; i < kLanes; ++i) {
        const uint64_t row =
            plan.row_bits(head_group.b, head_group.head, panel.slot[lane + i], cell);
        bits[i] = static_cast<Int>(row >> (slots.begin % kCell));
      }
      for (int32_t slot = slots.begin; slot < slots.end; ++slot, bits >>= 1) {
        Real* score = scores[slot - score_tile.slots.begin] + lane;
        store(score, (bits & 1) == 0 ? splat(-kInfinity) : load(score));
      }
    }
  }
  return hidden;
}

void Logits::hide_by_span_words(const ScoreTile& score_tile, Tile scores) const {
  const Plan plan = problem_.plan;
  const Panel& panel = score_tile.panel;
  constexpr int kBits = 8 * sizeof(Int);
  for (int32_t cell = score_tile.slots.begin / kCell; cell * kCell < score_tile.slots.end; ++cell) {
    Int parts[kCell / kBits][kPanel];
    for (int lane = 0; lane < panel.lanes; ++lane) {
      const uint64_t row =
          plan.row_bits(panel.head_group.b, panel.head_group.head, panel.slot[lane], cell);
      for (int i = 0; i < kCell / kBits; ++i) parts[i][lane] = static_cast<Int>(row >> i * kBits);
    }
    for (int i = 0; i < kCell / kBits; ++i) {
      const int32_t start = cell * kCell + i * kBits;
      const Span slots = overlap(score_tile.slots, {start, start + kBits});
      for (int lane = 0; lane < panel.lanes && !slots.empty(); lane += kLanes) {
        Ints bits = load<Ints>(parts[i] + lane) >> (slots.begin - start);
        Real* score = scores[slots.begin - score_tile.slots.begin] + lane;
        for (int32_t slot = slots.begin; slot < slots.end;
             ++slot, score += scores.stride, bits >>= 1) {
          store(score, (bits & 1) == 0 ? splat(-kInfinity) : load(score));
        }
      }
    }
  }
}

void Logits::backward(const ScoreTile& score_tile, Tile gradient, const Strided& bias, Real* bins) {
  const Panel& panel = score_tile.panel;
  if (bias && bias.column == 0) {
    // Sums over the keys come first: added one by one, each term would round the running total.
    int64_t offsets[kPanel];
    Real totals[kPanel] = {};
    panel.offsets(bias, offsets);
    score_tile.for_each([gradient, &totals](int key, int lane) {
      store(totals + lane, load(totals + lane) + load(gradient[key] + lane));
    });
    add_rows({totals, 1}, {bias, offsets, panel.count, 1});
  } else if (bias) {
    int64_t offsets[kPanel];
    transpose(gradient, bias_rows_, score_tile.count(), panel.lanes);
    add_rows(bias_rows_, entries(score_tile, bias, offsets, panel.count));
  }
  if (bins != nullptr) {
    const int64_t radius = problem_.mods.radius;
    const int common = common_bin(score_tile, problem_.mods.radius);
    for (int lane = 0; lane < panel.lanes; lane += kLanes) {
      const auto scatter = [&](Ints to, Vec values) {
        for (int i = 0; i < lesser(kLanes, panel.count - lane); ++i) {
          bins[(panel.head[lane + i] - panel.head_group.head) * (2 * radius + 1) + to[i]] +=
              values[i];
        }
      };
      Vec far = {};
      for (int key = 0; key < score_tile.count(); ++key) {
        if (common >= 0) {
          far += load(gradient[key] + lane);
        } else {
          scatter(bins_of(score_tile, key, lane, problem_.mods.radius), load(gradient[key] + lane));
        }
      }
      if (common >= 0) scatter(Ints{} + common, far);
    }
  }
  ScoreMods::differentiate(constants_, Scores{*this, score_tile, gradient});
}

}  // namespace attention_grid::cpu::AG_TARGET
