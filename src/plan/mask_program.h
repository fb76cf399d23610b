// Any combination of rules, as a program for a stack machine.
#pragma once

#include "plan/coverage.h"

namespace attention_grid {

struct MaskProgram {
  /// `without` leaves the pairs of its first operand that the second lacks.
  enum class Step : uint8_t { next_rule, both, either, without };

  Rule rules[kMaxRules];
  Step steps[2 * kMaxRules] = {};
  int32_t rule_count = 0;
  int32_t step_count = 0;

  /// Which of 1 to 64 neighbouring key rows the query sees. There is at least one rule.
  AG_INLINE uint64_t bits(const Query& query, Span run) const {
    if (step_count == 1) return rules[0].bits(query, run);
    uint64_t stack[kMaxRules];
    int depth = 0;
    for (int step = 0, rule = 0; step < step_count; ++step) {
      if (steps[step] == Step::next_rule) {
        stack[depth++] = rules[rule++].bits(query, run);
      } else {
        const uint64_t top = stack[--depth];
        uint64_t& below = stack[depth - 1];
        below = steps[step] == Step::either ? below | top
                                            : below & (steps[step] == Step::both ? top : ~top);
      }
    }
    return stack[depth - 1];
  }

  AG_INLINE Coverage covers(const Patch& patch) const {
    Coverage stack[kMaxRules] = {};
    int depth = 0;
    for (int step = 0, rule = 0; step < step_count; ++step) {
      if (steps[step] == Step::next_rule) {
        stack[depth++] = coverage(rules[rule++], patch);
      } else {
        const Coverage top = stack[--depth];
        Coverage& below = stack[depth - 1];
        below = steps[step] == Step::either
                    ? greater(below, top)
                    : lesser(below, steps[step] == Step::both ? top : opposite(top));
      }
    }
    return stack[0];
  }
};

}  // namespace attention_grid
