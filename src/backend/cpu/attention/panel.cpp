#include "backend/cpu/attention/panel.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// The keys of one cell that some query of the panel has a bit for.
uint64_t seen_bits(const Plan& plan, const Panel& panel, int32_t key_cell) {
  const HeadGroup& head_group = panel.head_group;
  const int32_t last = panel.slot[panel.count - 1];
  uint64_t bits = 0;
  for (int32_t slot = panel.slot[0]; slot <= last;) {
    const bool uniform = plan.cell(head_group.b, head_group.head, slot / kCell, key_cell) < 0;
    bits |= plan.row_bits(head_group.b, head_group.head, slot, key_cell);
    slot = uniform ? (slot / kCell + 1) * kCell : slot + 1;
  }
  return bits;
}

}  // namespace

void Panel::assign(const Problem& problem, const HeadGroup& of, int64_t first, int members) {
  const Plan& plan = problem.plan;
  head_group = of;
  count = members;
  lanes = round_up(members, kLanes);
  Reach some = {};
  Reach all = {{0, plan.keys}, {0, plan.keys}};
  const auto put = [&]<int Lanes>(int first_lane, int32_t at, int32_t turn) {
    const RowSpans spans = plan.row_spans(of.b, of.head, at);
    const int32_t query = plan.query_row(of.b, of.head, at);
    const Int place = plan.position(of.b, query);
    const int32_t own_head = of.head + turn;
    for (int lane = first_lane; lane < first_lane + Lanes; ++lane) {
      head[lane] = own_head;
      slot[lane] = at;
      row[lane] = query;
      position[lane] = place;
      near_begin[lane] = spans.near.begin;
      near_end[lane] = spans.near.end;
      fixed_begin[lane] = spans.fixed.begin;
      fixed_end[lane] = spans.fixed.end;
    }
    some.include({spans.near, spans.fixed});
    all = {overlap(all.near, spans.near), overlap(all.fixed, spans.fixed)};
  };
  // The last member fills the last vector, and the others then take their lanes.
  const int64_t last = first + members - 1;
  put.operator()<kLanes>(lanes - kLanes, static_cast<int32_t>(last / of.fold),
                         static_cast<int32_t>(last % of.fold));
  auto at = static_cast<int32_t>(first / of.fold);
  auto turn = static_cast<int32_t>(first % of.fold);
  for (int lane = 0; lane + 1 < members; ++lane) {
    put.operator()<1>(lane, at, turn);
    if (++turn == of.fold) {
      turn = 0;
      ++at;
    }
  }
  reach = some;
  common = all;
  if (problem.dropout > 0) {
    const Dropout dropout = dropout_of(problem, of);
    for (int lane = 0; lane < lanes; ++lane) {
      dropout_code[lane] = dropout.query_code(head[lane], row[lane]);
    }
  }
}

Span Panel::keys_in(const Plan& plan, Span block) const {
  Span part = hull(overlap(reach.near, block), overlap(reach.fixed, block));
  if (plan.cells && plan.span_words == 0 && !part.empty()) {
    Span seen;
    for (int32_t start = part.begin / kCell * kCell; start < part.end; start += kCell) {
      const uint64_t bits = seen_bits(plan, *this, start / kCell);
      if (bits == 0) continue;
      const Span set = {start + __builtin_ctzll(bits), start + kCell - __builtin_clzll(bits)};
      seen = hull(seen, overlap(part, set));
    }
    part = seen;
  }
  if (part.empty()) return {};
  return {part.begin - (part.begin - block.begin) % kPair, part.end};
}

void Panel::offsets(const Strided& tensor, int64_t* to) const {
  const Strided t = tensor;
  const auto of = [&](int lane) { return t.offset(head_group.b, head[lane], row[lane]); };
  const int64_t last = of(count - 1);
  for (int64_t lane = lanes - kLanes, i = 0; i < kLanes; ++i) to[lane + i] = last;
  for (int lane = 0, end = count - 1; lane < end; ++lane) to[lane] = of(lane);
}

bool Keys::assign(const Problem& problem, Span block, const Panel* panels, int panel_count,
                  Span* parts) {
  Span needed;
  for (int i = 0; i < panel_count; ++i) {
    parts[i] = panels[i].keys_in(problem.plan, block);
    needed = hull(needed, parts[i]);
  }
  if (needed.empty()) return false;
  slots = needed;
  const HeadGroup& head_group = panels[0].head_group;
  const int n = count();
  consecutive = true;
  paged = problem.kv.is_paged() ? &problem.kv : nullptr;
  if (problem.plan.key_rows) {
    const int32_t* map = problem.plan.key_rows.at(head_group.b, head_group.head) + needed.begin +
                         int64_t{panels[0].slot[0]} * problem.plan.selection.list_length;
    for (int i = 0; i < n; ++i) {
      row[i] = map[i];
      consecutive &= map[i] == map[0] + i;
    }
  } else {
    using Eight = int32_t __attribute__((vector_size(32)));
    static_assert(kBlock % 8 == 0);
    Eight next = Eight{0, 1, 2, 3, 4, 5, 6, 7} + needed.begin;
    for (int i = 0; i < n; i += 8, next += 8) store(row + i, next);
  }
  if (problem.dropout > 0) {
    const Dropout dropout = dropout_of(problem, head_group);
    for (int i = 0; i < n; ++i) dropout_code[i] = dropout.key_code(row[i]);
  }
  return true;
}

Rows Keys::rows_of(const Strided& tensor, const HeadGroup& head_group, int width) {
  const int64_t step = tensor.row;
  const int n = count();
  for (int i = 0; i < n;) {
    int64_t start = tensor.offset(head_group.b, head_group.kv_head);
    int end = n;
    if (paged != nullptr) {
      start = paged->offset(tensor, head_group.b, head_group.kv_head, row[i]) - row[i] * step;
      end = i + (consecutive ? paged->run(tensor, head_group.b, row[i], n - i) : 1);
    }
    for (; i < end; ++i) offsets[i] = start + row[i] * step;
  }
  return {tensor, offsets, n, width};
}

int assign_panels(const Problem& problem, const HeadGroup& head_group, int64_t first, int most,
                  Panel* panels) {
  const int64_t members = int64_t{head_group.fold} *
                          (head_group.slots_end != 0 ? head_group.slots_end : problem.plan.queries);
  int count = 0;
  for (; count < most && first < members; ++count, first += kPanel) {
    panels[count].assign(problem, head_group, first,
                         static_cast<int>(lesser<int64_t>(kPanel, members - first)));
  }
  return count;
}

}  // namespace attention_grid::cpu::AG_TARGET
