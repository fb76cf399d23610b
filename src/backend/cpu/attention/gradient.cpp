#include "backend/cpu/attention/gradient.h"

#include <sched.h>

#include "backend/cpu/simd/math.h"
#include "backend/cpu/tile/pairs.h"

namespace attention_grid::cpu::AG_TARGET {

void OrderedReduction::wait(int32_t slot) const {
  if (before_ == nullptr) return;
  const int32_t needed = same_keys_ ? slot : kEnd;
  while (__atomic_load_n(&before_->passed, __ATOMIC_ACQUIRE) < needed) sched_yield();
}

Gradient::Gradient(Arena& arena, const Problem& problem, const Gradients& gradients,
                   const Rule* rule, int max_panels, int strands)
    : problem_(problem),
      gradients_(gradients),
      rule_(rule),
      tile_rule_(rule == nullptr ? nullptr : rule->for_worker(arena, max_panels)),
      max_panels_(max_panels),
      strands_(strands),
      bin_count_(gradients.relative_bias
                     ? HeadGroups(problem).fold * (2 * int64_t{problem.mods.radius} + 1)
                     : 0),
      panels_(arena.take<Panel>(max_panels)),
      terms_(arena.take<RowTerms>(max_panels)),
      logits_(arena, problem),
      shifts_(gradients.bias && gradients.bias.column == 0 &&
              gradients.sink_share != SinkShare::alone),
      ahead_(problem) {
  const auto columns = [&](int width) {
    return arena.panel(int64_t{max_panels} * round_up(width, kLanes));
  };
  const int width = problem.head_dim;
  const int value_dim = problem.value_dim;
  const int64_t members = int64_t{max_panels} * kPanel;
  const int keys = lesser(kBlock, problem.plan.keys);
  q_ = {width, arena.tile(members, width), columns(width)};
  dout_ = {value_dim, arena.tile(members, value_dim), columns(value_dim)};
  dq_ = {width, {}, columns(width)};
  strand_sums_ = {width, {}, columns(strands > 1 ? width : 0)};
  k_ = arena.tile(keys, width);
  finite_k_ = arena.tile(keys, width);
  v_ = arena.tile(keys, value_dim);
  dk_ = arena.tile(keys, width);
  dv_ = arena.tile(keys, value_dim);
  weights_ = arena.tile(keys + kLanes, kBand);
  slopes_ = arena.tile(keys + kLanes, kBand);
  paired_slopes_ = arena.panel(kPair == 2 ? keys : 0);
  out_ = arena.panel(value_dim);
  rows_ = arena.tile(kPanel, greater(width, value_dim));
  bins_ = gradients.relative_bias ? arena.take<Real>(bin_count_) : nullptr;
  if (!ListProducts::suit(problem, ListProducts::kKeys)) return;
  dq_rows_ = arena.tile(kPanel, width);
  in_place_ = arena.take<ListProducts>(1);
  if (in_place_ != nullptr) ::new (in_place_) ListProducts(problem);
}

void Gradient::run(const HeadGroup& head_group, int64_t first_member, const KeySums& sums,
                   const OrderedReduction& reduction, const KvSplit& split) {
  [[maybe_unused]] const FlushToZero flush;
  const int count = count_ =
      assign_panels(problem_, head_group, first_member, max_panels_, panels_);
  Reach reach = {};
  for (int i = 0; i < count; ++i) reach.include(panels_[i].reach);
  reach = {overlap(reach.near, split.slots), overlap(reach.fixed, split.slots)};
  const Blocks blocks = rule_ == nullptr ? Blocks(reach) : rule_->blocks(head_group, reach);
  uint32_t strands = 0;
  for (int block = 0; block < blocks.count() && strands + 1 != 1U << strands_; ++block)
    strands |= 1U << blocks[block].begin / kBlock % strands_;
  if (split.strand >= 0) strands &= 1U << split.strand;
  bias_ = shifts_ ? Strided{} : sums.bias;
  const bool per_row = sums.sinks != nullptr || shifts_;
  const bool idle = strands == 0 && !per_row && tile_rule_ == nullptr;
  for (int i = 0; i < count && !idle; ++i) start(i, split);
  fill(bins_, bin_count_, 0);
  if (tile_rule_ != nullptr) tile_rule_->start({panels_, count, q_.columns, dout_.columns});
  if (sums.later != nullptr && !idle) {
    const int rows = ceil_div((count - 1) * kPanel + panels_[count - 1].count, kPair);
    copy_rows(q_.rows, sums.later[0].rows, rows, q_.width);
    copy_rows(dout_.rows, sums.later[1].rows, rows, dout_.width);
  }

  delivered_ = split.slots.begin;
  const bool several = (strands & (strands - 1)) != 0;
  for (int strand = 0; strand < strands_; ++strand) {
    if ((strands >> strand & 1) == 0) continue;
    walk(blocks, strand, sums, reduction);
    if (several) add_strand(strand == __builtin_ctz(strands));
  }
  deliver_zeros(head_group, sums, {delivered_, split.slots.end});
  for (int i = 0; i < count; ++i) finish(i, idle ? nullptr : several ? &strand_sums_ : &dq_, split);

  reduction.wait(OrderedReduction::kEnd);
  const int32_t group_start = head_group.kv_head * problem_.group();
  for (int64_t i = 0; i < bin_count_; ++i) {
    sums.bins[(head_group.head - group_start) * (2 * int64_t{problem_.mods.radius} + 1) + i] +=
        bins_[i];
  }
  for (int i = 0; i < count && per_row; ++i) add_row_gradients(i, sums, split.leads);
  reduction.pass(OrderedReduction::kEnd);
}

void Gradient::walk(const Blocks& blocks, int strand, const KeySums& sums,
                    const OrderedReduction& reduction) {
  const HeadGroup& head_group = panels_[0].head_group;
  // Progress counts on from strand to strand.
  const int32_t passed = strand * round_up(problem_.plan.keys, kBlock);
  // The only sum that runs can have in common before they deliver a block.
  const bool shares_bias = bias_ && (bias_.row == 0 || (bias_.head == 0 && problem_.group() > 1));
  Span parts[kMembers / kPanel];
  for (int block = 0; block < blocks.count(); ++block) {
    const Span slots = blocks[block];
    if (slots.begin / kBlock % strands_ != strand) continue;
    if (!keys_.assign(problem_, slots, panels_, count_, parts)) continue;
    if (in_place_ == nullptr) load_block(head_group);
    if (in_place_ == nullptr && problem_.plan.selection)
      ahead_.follow(block, blocks, panels_, count_);
    if (sums.later != nullptr) {
      put_aside(sums.later);
      continue;
    }
    const auto take_turn = [&] {
      reduction.wait(passed + slots.end);
      reduction.pass(passed + slots.begin);
    };
    if (shares_bias) take_turn();
    for (int first = 0; first < count_; first += kBandPanels) {
      meet_band(first, lesser(kBandPanels, count_ - first), parts + first);
    }
    if (!shares_bias) take_turn();
    deliver_zeros(head_group, sums, {delivered_, keys_.slots.begin});
    deliver_block(head_group, sums);
    delivered_ = keys_.slots.end;
    reduction.pass(passed + slots.end);
  }
}

void Gradient::add_strand(bool first) {
  const auto scale = static_cast<Real>(problem_.mods.scale);
  Real* total = strand_sums_.columns.data;
  const Real* end = dq_.columns_of(count_).data;
  for (Real* term = dq_.columns.data; term < end; term += kLanes, total += kLanes) {
    store(total, first ? load(term) * scale : load(total) + load(term) * scale);
    store(term, Vec{});
  }
}

void Gradient::put_aside(const KeyTerms* terms) {
  const int keys = keys_.count();
  for (int i = 0; i < count_; ++i) {
    const ScoreTile score_tile = {panels_[i], keys_, keys_.slots, &ahead_};
    const int lanes = panels_[i].lanes;
    const Tile to[] = {terms[0].factors.from(keys_.slots.begin, i * kPanel / kPair),
                       terms[1].factors.from(keys_.slots.begin, i * kPanel / kPair)};
    const bool direct = kPair == 1 && to[0].stride == lanes;
    const Tile from[] = {direct ? to[0] : Tile{slopes_.data, lanes},
                         direct ? to[1] : Tile{weights_.data, lanes}};
    in_place_ != nullptr ? meet_in_place(score_tile, from[1], from[0])
                         : meet(i, score_tile, from[1], from[0]);
    for (int side = 0; side < 2 && !direct; ++side) {
      if (kPair == 1) copy_rows(from[side], to[side], keys, panels_[i].count);
      pair_columns(from[side], to[side], keys, panels_[i].count);
    }
  }
}

// Shifting a row's logits and its sink together changes only lse. So the gradient of a bias that is
// constant along the keys is dlse less that of the sink, where a sum over the keys would leave
// noise.
void Gradient::add_row_gradients(int index, const KeySums& sums, bool leads) const {
  const Panel& panel = panels_[index];
  const RowTerms& terms = terms_[index];
  const Strided& sinks = problem_.mods.sinks;
  const int64_t b = panel.head_group.b;
  for (int lane = 0; lane < panel.count; ++lane) {
    if (terms.inverse[lane] == 0) continue;
    const int32_t head = panel.head[lane];
    const Real weight = sinks ? scalar_exp(*sinks.at<Real>(0, head) - terms.row_max[lane]) : 0;
    const Real of_sink = sinks ? -weight * terms.inverse[lane] * terms.sink[lane] : 0;
    if (sums.sinks != nullptr) sums.sinks[head % problem_.group()] += of_sink;
    if (!shifts_) continue;
    const bool takes_lse = leads && gradients_.lse && gradients_.sink_share == SinkShare::first;
    const Real dlse = takes_lse ? *gradients_.lse.at<Real>(b, head, panel.row[lane]) : 0;
    *sums.bias.at<Real>(b, head, panel.row[lane]) += dlse - of_sink;
  }
}

// Returns false if the rows must go through floats and make_operand().
bool Gradient::copy_operand(int index, const Rows& rows, const Operand& operand) {
  if (!copy_row_pairs(rows, operand.rows.from(int64_t{index} * kPanel / kPair))) return false;
  copy_column_pairs(rows, rows_);
  transpose(rows_, operand.columns_of(index), rows.count, ceil_div(operand.width, kPair));
  return true;
}

void Gradient::make_operand(int index, const Operand& operand, bool clear) {
  const int lanes = panels_[index].lanes;
  const int64_t first = int64_t{index} * kPanel;
  const Tile rows = operand.rows.from(first);
  transpose(pair_columns(rows, rows_, lanes, operand.width), operand.columns_of(index), lanes,
            ceil_div(operand.width, kPair));
  if (clear) clear_non_finite(rows, lanes, operand.width);
  pair_rows(rows, operand.rows.from(first / kPair), lanes, operand.width);
}

// A weight of 0 does not keep a NaN out of a product. A NaN in q or k reaches the pairs that are
// visible through their logits, so the operands that it is summed from have it cleared; and a row
// that sees nothing has the gradient of its output cleared.
void Gradient::start(int index, const KvSplit& split) {
  const Panel& panel = panels_[index];
  RowTerms& terms = terms_[index];
  const int64_t b = panel.head_group.b;
  const int64_t first = int64_t{index} * kPanel;
  int64_t offsets[kPanel];
  const auto rows_of = [&](const Strided& tensor, int width) {
    panel.offsets(tensor, offsets);
    return Rows{tensor, offsets, panel.lanes, width};
  };
  uint32_t blind = 0;
  for (int lane = 0; lane < panel.lanes; ++lane) {
    const Real sum = *problem_.stats.at<Real>(b, panel.head[lane], panel.row[lane], 1);
    terms.row_max[lane] =
        sum == 0 ? 0 : *problem_.stats.at<Real>(b, panel.head[lane], panel.row[lane], 0);
    terms.inverse[lane] = lane < panel.count && sum != 0 ? 1 / sum : 0;
    blind |= sum == 0 ? 1U << lane : 0;
  }
  const Rows q = rows_of(problem_.q, q_.width);
  if (!copy_operand(index, q, q_)) make_operand(index, q_, !load_rows(q, q_.rows.from(first)));
  const Rows upstream = rows_of(gradients_.out, dout_.width);
  if (blind != 0 || !copy_operand(index, upstream, dout_)) {
    load_rows(upstream, dout_.rows.from(first));
    for (; blind != 0; blind &= blind - 1)
      fill(dout_.rows[first + __builtin_ctz(blind)], dout_.width, 0);
    make_operand(index, dout_, false);
  }

  // dout.out is summed as dout.v will be, so the two cancel exactly where one key has all the
  // weight.
  const int depth = ceil_div(dout_.width, kPair);
  const Tile dout = dout_.columns_of(index);
  const bool leads =
      split.leads && split.slots.begin == 0 && gradients_.sink_share != SinkShare::later;
  load_column_pairs(rows_of(problem_.out, dout_.width), rows_);
  transpose(rows_, out_, panel.lanes, depth);
  for (int lane = 0; lane < panel.lanes; lane += kLanes) {
    Vec sum = {};
    for (int d = 0; d < depth; ++d) sum = dot_step(load(out_[d] + lane), load(dout[d] + lane), sum);
    store(terms.delta + lane, sum);
    store(terms.sink + lane, leads && gradients_.sink_share == SinkShare::alone ? sum : Vec{});
  }
  for (int lane = 0; lane < panel.count && gradients_.lse; ++lane) {
    if (terms.inverse[lane] == 0) continue;
    const Real dlse = *gradients_.lse.at<Real>(b, panel.head[lane], panel.row[lane]);
    terms.delta[lane] -= dlse;
    if (leads) terms.sink[lane] -= dlse;
  }
  if (in_place_ != nullptr) return fill(dq_rows_.data, panel.lanes * dq_rows_.stride, 0);
  fill(dq_.columns_of(index).data, int64_t{round_up(dq_.width, kLanes)} * kPanel, 0);
}

void Gradient::load_block(const HeadGroup& head_group) {
  if (tile_rule_ != nullptr) tile_rule_->enter(keys_.slots);
  const int count = keys_.count();
  const Rows k = keys_.rows_of(problem_.kv.k, head_group, q_.width);
  k_operand_ = k_;
  if (copy_row_pairs(k, finite_k_)) {
    copy_column_pairs(k, k_);
  } else {
    if (load_rows(k, finite_k_)) {
      k_operand_ = pair_columns(finite_k_, k_, count, q_.width);
    } else {
      clear_non_finite(finite_k_, count, q_.width);
      load_column_pairs(k, k_);
    }
    pair_rows(finite_k_, finite_k_, count, q_.width);
  }
  load_column_pairs(keys_.rows_of(problem_.kv.v, head_group, dout_.width), v_);
  summed_ = false;
}

void Gradient::deliver_block(const HeadGroup& head_group, const KeySums& sums) {
  if (sums.alone) {
    Real scales[kBlock];
    fill(scales, kBlock, static_cast<Real>(problem_.mods.scale));
    store_rows(dk_, keys_.rows_of(sums.k, head_group, q_.width), scales);
    store_rows(dv_, keys_.rows_of(sums.v, head_group, dout_.width));
  } else {
    add_rows(dk_, keys_.rows_of(sums.k, head_group, q_.width),
             static_cast<Real>(problem_.mods.scale));
    add_rows(dv_, keys_.rows_of(sums.v, head_group, dout_.width));
  }
}

void Gradient::deliver_zeros(const HeadGroup& head_group, const KeySums& sums, Span slots) {
  if (!sums.alone) return;
  for (int32_t slot = slots.begin; slot < slots.end; ++slot) {
    const int32_t row = problem_.plan.key_row(head_group.b, head_group.head, slot);
    const int64_t offsets[] = {sums.k.offset(head_group.b, head_group.kv_head, row),
                               sums.v.offset(head_group.b, head_group.kv_head, row)};
    store_rows(kZeros, {sums.k, offsets, 1, q_.width});
    store_rows(kZeros, {sums.v, offsets + 1, 1, dout_.width});
  }
}

void Gradient::meet_band(int first_panel, int panel_count, const Span* parts) {
  Span slots;
  int met = 0;
  for (int i = 0; i < panel_count; ++i) {
    slots = hull(slots, parts[i]);
    met += parts[i].empty() ? 0 : parts[i].end - parts[i].begin;
  }
  if (slots.empty()) return;
  const int keys = slots.end - slots.begin;
  // Shallow products are a fifth slower, but spare the zeros around panels that see different keys.
  if (5 * met < 4 * keys * panel_count) {
    for (int i = 0; i < panel_count; ++i) meet_band(first_panel + i, 1, parts + i);
    return;
  }
  for (int i = 0; i < panel_count; ++i) {
    const Tile weights = weights_.from(0, int64_t{i} * kPanel);
    const Tile slopes = slopes_.from(0, int64_t{i} * kPanel);
    const Span part = parts[i].empty() ? Span{slots.end, slots.end} : parts[i];
    const auto clear = [&](int begin, int end) {
      for (int key = begin; key < end; ++key) {
        fill(weights[key], kPanel, 0);
        fill(slopes[key], kPanel, 0);
      }
    };
    const int skipped = part.begin - slots.begin;
    clear(0, skipped);
    clear(part.end - slots.begin, keys);
    if (part.empty()) continue;
    meet(first_panel + i, {panels_[first_panel + i], keys_, part, &ahead_}, weights.from(skipped),
         slopes.from(skipped));
  }
  const int queries = (panel_count - 1) * kPanel + panels_[first_panel + panel_count - 1].count;
  const int first_row = first_panel * kPanel / kPair;
  const int first_key = keys_.index(slots.begin);
  const auto sum = [&](Tile factors, const Operand& operand, Tile to) {
    const Broadcast left = by_rows(pair_columns(factors, factors, keys, queries));
    const Extent extent = {keys, operand.width, queries};
    const Tile right = operand.rows.from(first_row);
    if (summed_) return multiply_add(left, right, to.from(first_key), extent);
    fill(to.data, first_key * to.stride, 0);
    multiply(left, right, to.from(first_key), extent);
    fill(to[first_key + keys], (keys_.count() - first_key - keys) * to.stride, 0);
  };
  sum(weights_, dout_, dv_);
  sum(slopes_, q_, dk_);
  summed_ = true;
}

// Leaves in `weights` the probabilities after dropout, and in `slopes` the gradient of the scaled
// products.
void Gradient::meet(int panel, const ScoreTile& score_tile, Tile weights, Tile slopes) {
  const int lanes = score_tile.panel.lanes;
  const int count = score_tile.count();
  multiply(by_rows(k_operand_.from(score_tile.first())), q_.columns_of(panel), weights,
           {count, lanes, q_.width, score_tile.ahead});
  multiply(by_rows(v_.from(score_tile.first())), dout_.columns_of(panel), slopes,
           {count, lanes, dout_.width, score_tile.ahead});
  differentiate(panel, score_tile, weights, slopes);
  multiply_add(by_columns(finite_k_.from(score_tile.first() / kPair)),
               pair_rows(slopes, paired_slopes_, count, lanes), dq_.columns_of(panel),
               {q_.width, lanes, count, score_tile.ahead});
}

void Gradient::meet_in_place(const ScoreTile& score_tile, Tile weights, Tile slopes) {
  in_place_->find_rows(score_tile);
  in_place_->dot(ListProducts::kKeys, q_.columns, weights);
  in_place_->dot(ListProducts::kValues, dout_.columns, slopes);
  differentiate(0, score_tile, weights, slopes);
  in_place_->weigh(ListProducts::kKeys,
                   pair_rows(slopes, paired_slopes_, score_tile.count(), score_tile.panel.lanes),
                   dq_rows_);
}

// Starts from the products of q and k, and those of dout and v.
void Gradient::differentiate(int panel, const ScoreTile& score_tile, Tile weights, Tile slopes) {
  const int lanes = score_tile.panel.lanes;
  const int count = score_tile.count();
  logits_.apply(score_tile, weights);
  const Exponential exp(logits_.unit());
  RowTerms& terms = terms_[panel];
  const bool sums_sinks = shifts_ ? static_cast<bool>(problem_.mods.sinks)
                                  : gradients_.sinks && gradients_.sink_share != SinkShare::alone;
  const Vec whole = splat(gradients_.lse ? kInfinity : 1);
  const auto find_slopes = [&](const auto& dropout_factor) {
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const Vec row_max = load(terms.row_max + lane);
      const Vec inverse = load(terms.inverse + lane);
      const Vec delta = load(terms.delta + lane);
      Vec mean = {};
#pragma GCC unroll 2
      for (int key = 0; key < count; ++key) {
        const Vec logit = load(weights[key] + lane);
        const Vec p = exp(logit - row_max) * inverse;
        const auto factor = dropout_factor(key, lane);
        const Vec dp = load(slopes[key] + lane) * factor;
        if (sums_sinks) mean += logit == -kInfinity ? Vec{} : p * dp;
        Vec slope = p * (dp - delta);
        // The gain of dropout is rounded into `delta` otherwise than here, so the two no longer
        // cancel by themselves where one key has all the weight.
        if constexpr (std::is_same_v<decltype(factor), const Vec>)
          slope = p == whole ? Vec{} : slope;
        store(weights[key] + lane, logit == -kInfinity ? Vec{} : p * factor);
        store(slopes[key] + lane, logit == -kInfinity ? Vec{} : slope);
      }
      store(terms.sink + lane, load(terms.sink + lane) + mean);
    }
  };
  if (tile_rule_ != nullptr) {
    tile_rule_->screen(score_tile, weights);
    tile_rule_->differentiate(panel, score_tile, terms, weights, slopes);
  } else if (problem_.dropout > 0) {
    const Dropout dropout = dropout_of(problem_, score_tile.panel.head_group);
    const Vec gain = splat(static_cast<Real>(Dropout::gain(problem_.dropout)));
    find_slopes(
        [&](int key, int lane) { return score_tile.kept(dropout, key, lane) ? gain : Vec{}; });
  } else {
    find_slopes([](int /*key*/, int /*lane*/) { return Real{1}; });
  }
  logits_.backward(score_tile, slopes, bias_, bins_);
}

// `dq` is null for a run that has met no keys.
void Gradient::finish(int index, const Operand* dq, const KvSplit& split) {
  if (dq == nullptr && split.adds) return;
  const Panel& panel = panels_[index];
  const Tile rows = dq == nullptr ? kZeros : in_place_ != nullptr ? dq_rows_ : rows_;
  if (rows.data == rows_.data) transpose(dq->columns_of(index), rows, dq->width, panel.lanes);
  if (split.terms.data != nullptr) {
    return copy_rows(rows, split.terms.from(int64_t{index} * kPanel), panel.count, dq_.width);
  }
  const auto scale = dq == &strand_sums_ ? 1 : static_cast<Real>(problem_.mods.scale);
  int64_t offsets[kPanel];
  panel.offsets(split.q, offsets);
  const Rows to = {split.q, offsets, panel.count, dq_.width};
  if (split.adds) return add_rows(rows, to, scale);
  Real scales[kPanel];
  fill(scales, kPanel, scale);
  store_rows(rows, to, scales);
}

}  // namespace attention_grid::cpu::AG_TARGET
