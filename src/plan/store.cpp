#include "plan/store.h"

#include <algorithm>
#include <utility>

namespace attention_grid {
namespace {

// A smaller plan is built in about 10 microseconds. Keeping one takes a few, which a call whose
// pattern is new each time would notice.
constexpr int64_t kFewestSlots = 2048;

// Once a dense mask has left the processor's cache, copying and comparing it takes longer than
// planning it.
constexpr int64_t kMostMaskBytes = 1 << 20;

bool is_worth_keeping(const MaskExpr& branch, const PlanSpec& spec, Extents scores,
                      std::size_t max_bytes) {
  const bool reads_keys = spec.structure.sorts_keys || spec.rest.rule_count > 0;
  const int64_t query_slots = spec.grid.count() * scores.rows;
  if (query_slots + (reads_keys ? spec.grid.count() * scores.columns : 0) < kFewestSlots) {
    return false;
  }
  const PlanKey::Size key = PlanKey::size_for(branch, scores, spec.band.top_left);
  return key.mask_bytes <= kMostMaskBytes &&
         static_cast<std::size_t>(key.bytes) + query_slots * sizeof(RowSpans) <= max_bytes;
}

}  // namespace

KeptPlan::KeptPlan(PlanKey from, Build build, Executor* executor)
    : key(std::move(from)),
      tables({.executor = executor}, {}, Call::host_heap()),
      plan(build(key.spec(), tables)),
      bytes(sizeof(KeptPlan) + key.bytes() + tables.bytes_held()) {}

std::shared_ptr<const KeptPlan> PlanStore::find_or_build(const MaskExpr& branch,
                                                         const PlanSpec& spec, Extents scores,
                                                         KeptPlan::Build build, const Call& call) {
  // The host cannot compare a device's tensors without waiting for its stream, and a captured graph
  // must plan again on each replay.
  if (call.device().kind != DeviceKind::cpu ||
      !is_worth_keeping(branch, spec, scores, max_bytes_)) {
    ++built_;
    return nullptr;
  }
  PlanKey key(branch, spec.band, scores, spec.group);
  if (const std::lock_guard lock(mutex_); move_to_front(key)) {
    ++reused_;
    return entries_.front().kept;
  }
  auto kept = std::make_shared<const KeptPlan>(std::move(key), build, call.context().executor);
  const std::lock_guard lock(mutex_);
  // Another thread may have built the same plan meanwhile.
  if (kept->bytes <= max_bytes_ && !move_to_front(kept->key)) {
    entries_.push_front({kept, kept->key.sources()});
    ++insertions_;
    evict();
  }
  ++built_;
  return kept;
}

bool PlanStore::move_to_front(const PlanKey& key) {
  const auto found = std::ranges::find_if(entries_, [&](Entry& e) { return e.kept->key == key; });
  if (found == entries_.end()) return false;
  entries_.splice(entries_.begin(), entries_, found);
  return true;
}

std::size_t PlanStore::bytes() const {
  std::size_t sum = 0;
  for (const Entry& entry : entries_) sum += entry.kept->bytes;
  return sum;
}

void PlanStore::evict() {
  while (entries_.size() > PlanCache::kMaxPlans || bytes() > max_bytes_) entries_.pop_back();
}

PlanCache::PlanCache(std::size_t max_bytes) : store_(std::make_unique<PlanStore>()) {
  store_->max_bytes_ = max_bytes;
}

PlanCache::~PlanCache() = default;

PlanCache::Info PlanCache::info() const {
  const std::lock_guard lock(store_->mutex_);
  return {store_->built_, store_->reused_, store_->entries_.size(), store_->bytes()};
}

int64_t PlanCache::insertions() const { return store_->insertions_; }

std::size_t PlanCache::max_bytes() const { return store_->max_bytes_; }

void PlanCache::set_max_bytes(std::size_t max_bytes) {
  const std::lock_guard lock(store_->mutex_);
  store_->max_bytes_ = max_bytes;
  store_->evict();
}

void PlanCache::release(const void* memory, std::size_t bytes) {
  const auto is_inside = [&](const void* source) {
    return reinterpret_cast<std::uintptr_t>(source) - reinterpret_cast<std::uintptr_t>(memory) <
           bytes;
  };
  const std::lock_guard lock(store_->mutex_);
  store_->entries_.remove_if([&](PlanStore::Entry& entry) {
    return std::erase_if(entry.sources, is_inside) > 0 && entry.sources.empty();
  });
}

}  // namespace attention_grid
