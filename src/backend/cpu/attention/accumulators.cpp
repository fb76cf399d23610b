#include "backend/cpu/attention/accumulators.h"

#include "backend/cpu/attention/panel.h"

namespace attention_grid::cpu::AG_TARGET {

Accumulator::Accumulator(const Problem& problem, const Strided& gradient, int width, int64_t slots,
                         Call& call)
    : problem_(&problem), gradient_(gradient), width_(slots == 0 ? 0 : width) {
  const bool in_place = lies_like_a_tile(gradient, width);
  const int64_t size = slots * problem.plan.keys * round_up(width, kLanes);
  if (size != 0 && !in_place) buffers_ = call.allocate<Real>(size);
}

Tile Accumulator::tile(Chain chain) const {
  if (buffers_ == nullptr) return {gradient_.at<Real>(chain.b, chain.kv_head), gradient_.row};
  const int64_t stride = round_up(width_, kLanes);
  return {buffers_ + chain.slot * problem_->plan.keys * stride, stride};
}

Strided Accumulator::sums(Chain chain) const {
  if (buffers_ == nullptr) return gradient_;
  return {tile(chain).data, kRealDType, 0, 0, tile(chain).stride, 1};
}

void Accumulator::clear(Chain chain, Span keys) const {
  if (width_ == 0 || keys.empty()) return;
  const Tile rows = tile(chain);
  for (int key = keys.begin; key < keys.end; ++key) fill(rows[key], width_, 0);
}

void Accumulator::write(Chain chain, Span keys) const {
  if (buffers_ == nullptr) return;
  const int64_t start = gradient_.offset(chain.b, chain.kv_head);
  for (int32_t first = keys.begin; first < keys.end; first += kBlock) {
    const int count = lesser(kBlock, keys.end - first);
    int64_t offsets[kBlock];
    for (int i = 0; i < count; ++i) offsets[i] = start + (first + i) * gradient_.row;
    store_rows(tile(chain).from(first), {gradient_, offsets, count, width_});
  }
}

bool Accumulator::is_sparse() const {
  const Plan& plan = problem_->plan;
  const HeadGroups head_groups(*problem_);
  const int64_t lists = int64_t{plan.queries} * (head_groups.group / head_groups.fold);
  return buffers_ != nullptr && gradient_.column == 1 && plan.selection.list_length != 0 &&
         plan.selection.list_length < plan.keys / lists;
}

/// Calls `body(keys)` for spans of consecutive keys that cover all lists of the chain.
void Accumulator::for_each_listed(Chain chain, const auto& body) const {
  const Plan& plan = problem_->plan;
  const HeadGroups head_groups(*problem_);
  const int32_t first_head = chain.kv_head * head_groups.group;
  for (int32_t head = first_head; head < first_head + head_groups.group; head += head_groups.fold) {
    for (int32_t row = 0; row < plan.queries; ++row) {
      const int32_t* key =
          plan.key_rows.at(chain.b, head) + int64_t{row} * plan.selection.list_length;
      const int32_t* end = key + plan.row_spans(chain.b, head, row).near.end;
      while (key < end) {
        Span keys = {*key, *key + 1};
        while (++key < end && *key == keys.end) ++keys.end;
        body(keys);
      }
    }
  }
}

void Accumulator::clear_all(Chain chain) const {
  if (!is_sparse()) return clear(chain, {0, problem_->plan.keys});
  for_each_listed(chain, [&](Span keys) { clear(chain, keys); });
}

void Accumulator::write_all(Chain chain) const {
  if (!is_sparse()) return write(chain, {0, problem_->plan.keys});
  const int64_t size = size_of(gradient_.dtype);
  const int32_t joined = gradient_.row == width_ ? problem_->plan.keys : 1;
  for (int32_t key = 0; key < problem_->plan.keys; key += joined) {
    __builtin_memset(
        static_cast<char*>(gradient_.data) + gradient_.offset(chain.b, chain.kv_head, key) * size,
        0, size * joined * width_);
  }
  for_each_listed(chain, [&](Span keys) { write(chain, keys); });
}

}  // namespace attention_grid::cpu::AG_TARGET
