// Which rows the forward pass needs after the block of keys that it is working on.
#pragma once

#include "backend/cpu/attention/panel.h"

namespace attention_grid::cpu::AG_TARGET {

class Lookahead : public PrefetchQueue {
 public:
  AG_INLINE explicit Lookahead(const Problem& problem) : p_(problem) {}

  /// Queues the next block. After the last come the outputs and, if the panels are a whole stack,
  /// the inputs of the next stack, since short tasks are handed out in batches.
  AG_INLINE void follow(int block, const Blocks& blocks, const Panel* panels, int count) {
    clear();
    const Stack& stack = panels[0].stack;
    if (block + 1 < blocks.count()) return push_keys(stack, blocks[block + 1]);
    const Panel& last = panels[count - 1];
    const Span slots = {panels[0].slot[0], last.slot[last.count - 1] + 1};
    push_queries(p_.out, p_.value_width, stack, slots);
    if (slots.begin > 0 || slots.end < p_.plan.queries) return;

    const Stacks stacks(p_);
    const int64_t index = (stack.b * p_.heads + stack.head) / stack.fold + 1;
    if (index >= stacks.count) return;
    push_queries(p_.q, p_.width, stacks[index], slots);
    push_keys(stacks[index], blocks[0]);
  }

 private:
  AG_INLINE void push_keys(const Stack& stack, Span slots) {
    const Plan& plan = p_.plan;
    const int32_t* map = plan.key_rows ? plan.key_rows.at(stack.b, stack.head) : nullptr;
    const int32_t count = lesser(slots.end, plan.keys) - slots.begin;
    push(p_.kv.k, stack.b, stack.kv_head, map, slots.begin, count, p_.width);
    push(p_.kv.v, stack.b, stack.kv_head, map, slots.begin, count, p_.value_width);
  }

  AG_INLINE void push_queries(const Strided& tensor, int width, const Stack& stack, Span slots) {
    const Plan& plan = p_.plan;
    const int32_t* map = plan.query_rows ? plan.query_rows.at(stack.b, stack.head) : nullptr;
    for (int32_t head = stack.head; head < stack.head + stack.fold; ++head) {
      push(tensor, stack.b, head, map, slots.begin, slots.end - slots.begin, width);
    }
  }

  const Problem& p_;
};

}  // namespace attention_grid::cpu::AG_TARGET
