// Everything that a plan on the host depends on, as a value that can be compared.
#pragma once

#include <cstddef>
#include <vector>

#include "plan/mask_expr.h"

namespace attention_grid {

/// The arguments of make_spec, with copies of their tensors. A plan that is built from spec() reads
/// only the copies, so it matches its key whatever happens to the caller's memory meanwhile.
class PlanKey {
 public:
  /// What the copies would take.
  struct Size {
    int64_t bytes = 0;
    int64_t mask_bytes = 0;  ///< The part in masks with an entry for each pair.
  };
  static Size size_for(const MaskExpr& branch, Extents scores, bool top_left);

  PlanKey(MaskExpr branch, const Plan& band, Extents scores, int32_t group);
  PlanKey(PlanKey&&) = default;  // Moving a vector leaves its elements where they are.

  PlanSpec spec() const { return make_spec(branch_, band_, scores_, group_); }

  /// Where each tensor was copied from.
  const std::vector<const void*>& sources() const { return sources_; }

  std::size_t bytes() const { return (numbers_.size() + contents_.size()) * sizeof(int64_t); }

  bool operator==(const PlanKey& other) const {
    return numbers_ == other.numbers_ && contents_ == other.contents_;
  }

 private:
  void add(MaskExpr& expr);
  void add(Strided& tensor, Extents extents);

  MaskExpr branch_;
  Plan band_;
  Extents scores_;
  int32_t group_;
  std::vector<int64_t> numbers_;   ///< Kinds, arguments, dtypes and shapes.
  std::vector<int64_t> contents_;  ///< The tensors, each row-major and padded with zeros to a word.
  std::vector<const void*> sources_;
};

}  // namespace attention_grid
