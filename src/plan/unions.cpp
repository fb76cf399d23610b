// A union of rules that each want their own order of the tokens, as two disjoint branches.
#include <algorithm>
#include <optional>
#include <utility>

#include "plan/mask_expr.h"

namespace attention_grid {
namespace {

using Step = MaskProgram::Step;

// With fewer pairs, a second pass and its merge cost more than the bitmaps that they spare.
constexpr int64_t kFewestKeys = 512;
constexpr int64_t kFewestPairs = kFewestKeys * kFewestKeys;

bool needs_no_cells(const MaskExpr& expr) {
  return std::ranges::all_of(expr.under(Step::both), &MaskExpr::is_factor);
}

// The alternative without which the rest is a union that two spans express.
std::optional<std::size_t> odd_one_out(std::span<const MaskExpr> alternatives) {
  std::vector<std::size_t> unshared;
  for (std::size_t i = 0; i < alternatives.size(); ++i) {
    if (!alternatives[i].is_shared()) unshared.push_back(i);
  }
  if (alternatives.size() < 2 || unshared.empty() || unshared.size() > 2) return {};
  const auto is_interval = [&](std::size_t i) { return alternatives[i].is_interval(); };
  std::stable_partition(unshared.begin(), unshared.end(), is_interval);
  const std::size_t odd = unshared.back();
  if (is_interval(unshared.front()) != (unshared.size() == 2)) return {};
  return needs_no_cells(alternatives[odd]) ? std::optional(odd) : std::nullopt;
}

// A plan of its own form can leave out any union.
std::optional<std::size_t> with_own_form(std::span<const MaskExpr> alternatives) {
  const auto found = std::ranges::find_if(alternatives, &MaskExpr::has_own_form);
  if (alternatives.size() < 2 || found == alternatives.end()) return {};
  return found - alternatives.begin();
}

// c & (u | x) is the disjoint sum of c & u and (c & x) - u.
void add_split(const MaskExpr& branch, Extents scores, std::vector<MaskExpr>& branches) {
  const bool large =
      scores.rows > kMostUnsortedQueries && scores.rows * scores.columns >= kFewestPairs;
  const std::span<const MaskExpr> all = branch.under(Step::both);
  for (std::size_t i = 0; i < all.size() && !branch.has_own_form(); ++i) {
    const std::span<const MaskExpr> alternatives = all[i].under(Step::either);
    const std::optional<std::size_t> own =
        scores.columns >= kFewestKeys ? with_own_form(alternatives) : std::nullopt;
    const std::optional<std::size_t> odd = own || !large ? own : odd_one_out(alternatives);
    if (!odd) continue;
    std::vector<MaskExpr> others(alternatives.begin(), alternatives.end());
    others.erase(others.begin() + static_cast<std::ptrdiff_t>(*odd));
    const MaskExpr rest = combine(Step::either, others);

    std::vector<MaskExpr> factors(all.begin(), all.end());
    factors[i] = rest;
    if (own) {
      add_split(combine(Step::both, factors), scores, branches);
    } else {
      branches.push_back(combine(Step::both, factors));
    }
    factors[i] = alternatives[*odd];
    branches.push_back({Step::without, {}, {combine(Step::both, factors), rest}});
    return;
  }
  branches.push_back(branch);
}

// The window of a neighbourhood on three axes may touch four strips, and a plan has two spans.
void add_halves(MaskExpr branch, std::vector<MaskExpr>& branches) {
  MaskExpr& kept = branch.join == Step::without ? branch.operands[0] : branch;
  const std::span<const MaskExpr> axes = first_neighborhood(kept.under(Step::both));
  if (axes.size() == 3 && axes[1].rule.axis().may_straddle()) {
    Rule& middle = kept.operands[&axes[1] - kept.operands.data()].rule;
    middle.half = 1;
    branches.push_back(branch);
    middle.half = 2;
  }
  branches.push_back(std::move(branch));
}

}  // namespace

std::vector<MaskExpr> split_unions(std::vector<MaskExpr> branches, Extents scores) {
  if (scores.rows <= kMostUnsortedQueries && scores.columns < kFewestKeys) return branches;
  std::vector<MaskExpr> split;
  for (const MaskExpr& branch : branches) add_split(branch, scores, split);
  if (scores.rows <= kMostUnsortedQueries) return split;
  branches.clear();
  for (MaskExpr& branch : split) add_halves(std::move(branch), branches);
  return branches;
}

}  // namespace attention_grid
