// Which rows the forward pass needs after the block of keys that it is working on.
#pragma once

#include "backend/cpu/attention/panel.h"
#include "backend/cpu/attention/stored.h"

namespace attention_grid::cpu::AG_TARGET {

class Lookahead : public PrefetchQueue {
 public:
  AG_INLINE explicit Lookahead(const Problem& problem) : p_(problem) {}

  /// Queues the next block. After the last come the outputs and, if the panels are a whole head
  /// group, the inputs of the next head group, since short tasks are handed out in batches.
  AG_INLINE void follow(int block, const Blocks& blocks, const Panel* panels, int count) {
    clear();
    const HeadGroup& head_group = panels[0].head_group;
    if (p_.plan.selection) return follow_selection(blocks[block].end, panels, count);
    if (block + 1 < blocks.count()) return push_keys(head_group, blocks[block + 1]);
    const Panel& last = panels[count - 1];
    const Span slots = {panels[0].slot[0], last.slot[last.count - 1] + 1};
    push_queries(p_.out, p_.value_dim, head_group, slots);
    if (slots.begin > 0 || slots.end < p_.plan.queries) return;

    const HeadGroups head_groups(p_);
    const int64_t index = (head_group.b * p_.heads + head_group.head) / head_group.fold + 1;
    if (index >= head_groups.count) return;
    push_queries(p_.q, p_.head_dim, head_groups[index], slots);
    push_keys(head_groups[index], blocks[0]);
  }

 private:
  /// The rest of a query's list of keys, and else what the next query slots see.
  AG_INLINE void follow_selection(int32_t done, const Panel* panels, int count) {
    const Plan& plan = p_.plan;
    const HeadGroup& head_group = panels[0].head_group;
    const Panel& last = panels[count - 1];
    const int32_t next = last.slot[last.count - 1] + 1;
    // A row that serves few queries leaves little time to fetch the next.
    clear(ceil_div(64, (count - 1) * kPanel + last.lanes));
    if (done < last.reach.near.end) {
      return push_keys(head_group, overlap({done, done + kBlock}, last.reach.near), next - 1);
    }
    const int32_t slots = plan.queries * (plan.selection.choices + 1);
    if (next == slots) return;
    const Span keys = plan.row_spans(head_group.b, head_group.head, next).near;
    push_keys(head_group, overlap(keys, {0, keys.begin + kBlock}), next);
    push_queries(p_.q, p_.head_dim, head_group,
                 {next, lesser(2 * next - panels[0].slot[0], slots)});
  }

  AG_INLINE void push_keys(const HeadGroup& head_group, Span slots, int64_t query = 0) {
    const Plan& plan = p_.plan;
    const int32_t* map = plan.key_rows ? plan.key_rows.at(head_group.b, head_group.head) : nullptr;
    map += query * plan.selection.list_length;
    const KvSource& kv = p_.kv;
    if (kv.is_paged() && map != nullptr) return;
    const int32_t end = lesser(slots.end, plan.key_count(head_group.b, head_group.head));
    for (int32_t key = slots.begin, count = 0; key < end; key += count) {
      count = kv.run(kv.k, head_group.b, key, end - key);
      const int64_t b = kv.is_paged() ? kv.pages.page(head_group.b, key) : head_group.b;
      const int32_t row = kv.is_paged() ? key % kv.pages.page_size : key;
      push(kv.k, b, head_group.kv_head, map, row, count, stored_key_width(p_));
      if (values_lie_in_keys(p_)) continue;
      push(kv.v, b, head_group.kv_head, map, row, count, stored_value_width(p_));
    }
  }

  AG_INLINE void push_queries(const Strided& tensor, int width, const HeadGroup& head_group,
                              Span slots) {
    const Plan& plan = p_.plan;
    const int32_t* map =
        plan.query_rows ? plan.query_rows.at(head_group.b, head_group.head) : nullptr;
    for (int32_t head = head_group.head; head < head_group.head + head_group.fold; ++head) {
      push(tensor, head_group.b, head, map, slots.begin, slots.end - slots.begin, width);
    }
  }

  const Problem& p_;
};

}  // namespace attention_grid::cpu::AG_TARGET
