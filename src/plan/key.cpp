#include "plan/key.h"

#include <array>
#include <cstring>
#include <utility>

#include "core/broadcast.h"
#include "core/chunk.h"
#include "core/scratch.h"

namespace attention_grid {
namespace {

constexpr int64_t kWord = sizeof(int64_t);

// The rows and columns that a rule reads of its first and second tensor.
std::array<Extents, 2> entries_read(const Rule& rule, Extents scores, bool top_left) {
  const auto grid = [&](int64_t rows, int64_t columns) {
    return Extents{scores.batch, scores.heads, rows, columns};
  };
  const Extents per_query = grid(1, scores.rows);
  const Extents per_key = grid(1, scores.columns);
  switch (rule.kind) {
    case Rule::Kind::band:
    case Rule::Kind::prefix:
    case Rule::Kind::dilated:
    case Rule::Kind::axis:
      return {grid(1, 1)};
    case Rule::Kind::ragged:
    case Rule::Kind::packed:
      return {grid(1, rule.offset_count), grid(1, rule.offset_count)};
    case Rule::Kind::intervals:
      return {per_query, per_query};
    case Rule::Kind::keep:
    case Rule::Kind::buckets:
      return {per_query, per_key};
    case Rule::Kind::documents:
    case Rule::Kind::global:
      return {per_key, per_key};
    case Rule::Kind::blocks:
      return {grid(ceil_div<int64_t>(top_left ? scores.rows : scores.columns, rule.numbers[0]),
                   ceil_div<int64_t>(scores.columns, rule.numbers[0]))};
    case Rule::Kind::selected:
      return {grid(scores.rows, rule.numbers[1])};
    case Rule::Kind::mask:
      break;
  }
  return {scores};
}

int64_t words_for(const Strided& tensor, Extents extents) {
  const Extents own = own_extents(tensor, extents);
  return tensor ? ceil_div(own.row_count() * own.columns * size_of(tensor.dtype), kWord) : 0;
}

// Whether the second tensor is the first again. The planner then sorts only one side.
bool repeats_tensor(const Rule& rule, const std::array<Extents, 2>& extents) {
  return rule.first == rule.second && extents[0].columns == extents[1].columns;
}

template <class T>
void copy_rows(const Strided& from, const Strided& to, Extents extents) {
  auto* target = static_cast<T*>(to.data);
  for (int64_t row = 0; row < extents.row_count(); ++row, target += extents.columns) {
    const RowIndex at(extents, row);
    const T* source = from.at<const T>(at.b, at.h, at.i);
    if (from.column == 1) {
      std::memcpy(target, source, extents.columns * sizeof(T));
    } else {
      for (int64_t j = 0; j < extents.columns; ++j) target[j] = source[j * from.column];
    }
  }
}

}  // namespace

PlanKey::Size PlanKey::size_for(const MaskExpr& branch, Extents scores, bool top_left) {
  Size size;
  for (const MaskExpr& operand : branch.operands) {
    const Size part = size_for(operand, scores, top_left);
    size = {size.bytes + part.bytes, size.mask_bytes + part.mask_bytes};
  }
  if (!branch.is_leaf()) return size;
  const Rule& rule = branch.rule;
  const std::array<Extents, 2> extents = entries_read(rule, scores, top_left);
  size.bytes = kWord * words_for(rule.first, extents[0]);
  if (!repeats_tensor(rule, extents)) size.bytes += kWord * words_for(rule.second, extents[1]);
  if (rule.kind == Rule::Kind::mask) size.mask_bytes = size.bytes;
  return size;
}

PlanKey::PlanKey(MaskExpr branch, const Plan& band, Extents scores, int32_t group)
    : branch_(std::move(branch)), band_(band), scores_(scores), group_(group) {
  // The copies must not move once a rule points to one.
  contents_.reserve(size_for(branch_, scores, band.top_left).bytes / kWord + scores.batch);
  numbers_.reserve(64);
  numbers_.assign({scores.batch, scores.heads, scores.rows, scores.columns, band.top_left ? 1 : 0,
                   band.left, band.right, group});
  Strided lengths{const_cast<int32_t*>(band.lengths.data), DType::i32, band.lengths.batch};
  add(lengths, {scores.batch});
  band_.lengths.data = static_cast<const int32_t*>(lengths.data);
  sources_.clear();  // The lengths are in the call's scratch memory.
  add(branch_);
}

void PlanKey::add(MaskExpr& expr) {
  numbers_.insert(numbers_.end(), {static_cast<int64_t>(expr.join), std::ssize(expr.operands)});
  for (MaskExpr& operand : expr.operands) add(operand);
  if (!expr.is_leaf()) return;
  Rule& rule = expr.rule;
  const std::array<Extents, 2> extents = entries_read(rule, scores_, band_.top_left);
  const bool repeats = repeats_tensor(rule, extents);
  numbers_.insert(numbers_.end(),
                  {static_cast<int64_t>(rule.kind), rule.offset_count, rule.half, repeats ? 1 : 0});
  numbers_.insert(numbers_.end(), std::begin(rule.numbers), std::end(rule.numbers));
  add(rule.first, extents[0]);
  if (repeats) {
    rule.second = rule.first;
  } else {
    add(rule.second, extents[1]);
  }
}

// Points `tensor` to its copy.
void PlanKey::add(Strided& tensor, Extents extents) {
  numbers_.push_back(tensor ? static_cast<int64_t>(tensor.dtype) : -1);
  if (!tensor) return;
  const Extents own = own_extents(tensor, extents);
  numbers_.insert(numbers_.end(), {own.batch, own.heads, own.rows, own.columns});
  const std::size_t start = contents_.size();
  contents_.resize(start + words_for(tensor, extents));
  const Strided copy = row_major(contents_.data() + start, tensor.dtype, own);
  const auto copier = tensor.dtype == DType::boolean ? copy_rows<uint8_t>
                      : tensor.dtype == DType::i32   ? copy_rows<int32_t>
                                                     : copy_rows<int64_t>;
  copier(tensor, copy, own);
  sources_.push_back(std::exchange(tensor, copy).data);
}

}  // namespace attention_grid
