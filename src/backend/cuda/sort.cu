// A radix sort with one block for each row. Ids are 64 bits wide but span a small range, which is
// known only on the device. A library sort fixes its passes on the host and would need nine; this
// one usually makes one, and none for a row that is in order.
#include <climits>

#include "backend/cuda/ptx/warp.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/sort.h"

namespace attention_grid::cuda {
namespace {

constexpr int kWarps = 32;
constexpr int kThreads = kWarps * 32;
constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;
constexpr int kTierBits = 2;

struct SortJob {
  SortEntry* entries;
  SortEntry* spare;
  int32_t columns;
  Sorted sorted;
};

struct KeyRange {
  long long lowest = LLONG_MAX;  // The type of the 64-bit atomics.
  long long highest = LLONG_MIN;
  int32_t first_tier = 0;
  int32_t first_two_tiers = 0;
  int32_t descents = 0;
};

struct SortShared {
  KeyRange extent;
  int32_t places[kWarps][kDigits];
  int32_t totals[kDigits];
};

AG_DEVICE bool is_left_out(const SortEntry& entry) { return entry.tier == kTiers - 1; }

AG_DEVICE KeyRange range_of_row(const SortEntry* entries, int32_t columns, KeyRange& total) {
  if (threadIdx.x == 0) total = {};
  __syncthreads();
  KeyRange own;
  for (auto i = static_cast<int32_t>(threadIdx.x); i < columns; i += kThreads) {
    const SortEntry entry = entries[i];
    const SortEntry before = entries[greater(i - 1, 0)];
    own.descents += entry.tier != before.tier ? entry.tier < before.tier : entry.id < before.id;
    own.first_tier += entry.tier == 0;
    own.first_two_tiers += entry.tier <= 1;
    if (is_left_out(entry)) continue;
    own.lowest = lesser<long long>(own.lowest, entry.id);
    own.highest = greater<long long>(own.highest, entry.id);
  }
  for (int distance = 1; distance < 32; distance *= 2) {
    own.lowest = lesser(own.lowest, ptx::exchange(own.lowest, distance));
    own.highest = greater(own.highest, ptx::exchange(own.highest, distance));
  }
  if (ptx::lane() == 0) {
    atomicMin(&total.lowest, own.lowest);
    atomicMax(&total.highest, own.highest);
  }
  atomicAdd(&total.first_tier, own.first_tier);
  atomicAdd(&total.first_two_tiers, own.first_two_tiers);
  atomicAdd(&total.descents, own.descents);
  __syncthreads();
  return total;
}

/// One digit of the number whose low `id_bits` bits are id - lowest and whose top is the tier.
struct Digit {
  uint64_t lowest;
  int id_bits;
  int shift;

  AG_DEVICE uint32_t operator()(const SortEntry& entry) const {
    const uint64_t id = is_left_out(entry) ? 0 : static_cast<uint64_t>(entry.id) - lowest;
    const auto tier = static_cast<uint32_t>(entry.tier);
    if (shift >= id_bits) return tier >> (shift - id_bits);
    return (static_cast<uint32_t>(id >> shift) | tier << lesser(id_bits - shift, kDigitBits)) %
           kDigits;
  }
};

/// Turns each warp's count of each digit into the place of its first such entry.
AG_DEVICE void counts_to_places(SortShared& shared) {
  const auto digit = static_cast<int>(threadIdx.x);
  if (digit < kDigits) {
    int32_t total = 0;
    for (const auto& counts : shared.places) total += counts[digit];
    shared.totals[digit] = total;
  }
  __syncthreads();
  if (digit < kDigits) {
    int32_t place = 0;
    for (int lower = 0; lower < digit; ++lower) place += shared.totals[lower];
    for (auto& counts : shared.places) {
      const int32_t count = counts[digit];
      counts[digit] = place;
      place += count;
    }
  }
}

/// A stable counting sort. Each warp takes one run of neighbouring entries.
AG_DEVICE void distribute(const SortEntry* from, SortEntry* to, int32_t columns, Digit digit_of,
                          SortShared& shared) {
  const auto warp = static_cast<int32_t>(threadIdx.x / 32);
  const int32_t run = ceil_div(columns, kThreads) * 32;
  const int32_t end = lesser((warp + 1) * run, columns);
  int32_t* places = shared.places[warp];

  for (int digit = ptx::lane(); digit < kDigits; digit += 32) places[digit] = 0;
  ptx::sync_warp();
  for (int32_t i = warp * run + ptx::lane(); i < end; i += 32) {
    atomicAdd(&places[digit_of(from[i])], 1);
  }
  __syncthreads();
  counts_to_places(shared);
  __syncthreads();

  for (int32_t first = warp * run; first < end; first += 32) {
    const bool exists = first + ptx::lane() < end;
    const SortEntry entry = from[exists ? first + ptx::lane() : first];
    const uint32_t digit = exists ? digit_of(entry) : kDigits;
    const uint32_t equals = ptx::match(digit);
    const int rank = __popc(equals & ((1U << ptx::lane()) - 1));
    if (exists) to[places[digit] + rank] = entry;
    ptx::sync_warp();
    if (exists && rank == 0) places[digit] += __popc(equals);
    ptx::sync_warp();
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) sort_row(const __grid_constant__ SortJob job) {
  auto& shared = ptx::shared_memory<SortShared>();
  const int64_t start = int64_t{blockIdx.x} * job.columns;
  SortEntry* from = job.entries + start;
  SortEntry* to = job.spare + start;

  const KeyRange extent = range_of_row(from, job.columns, shared.extent);
  if (extent.descents > 0) {
    const auto lowest = static_cast<uint64_t>(extent.lowest);
    const uint64_t range = static_cast<uint64_t>(extent.highest) - lowest;
    const int id_bits = 64 - __clzll(static_cast<long long>(range));
    const bool one_tier = extent.first_tier == job.columns;
    for (int shift = 0; shift < id_bits + (one_tier ? 0 : kTierBits); shift += kDigitBits) {
      distribute(from, to, job.columns, {lowest, id_bits, shift}, shared);
      SortEntry* const done = to;
      to = from;
      from = done;
    }
  }
  for (auto i = static_cast<int32_t>(threadIdx.x); i < job.columns; i += kThreads) {
    job.sorted.columns[start + i] = from[i].column;
    if (job.sorted.ids != nullptr) job.sorted.ids[start + i] = from[i].id;
  }
  if (threadIdx.x == 0) {
    job.sorted.summaries[blockIdx.x] = {extent.first_tier, extent.first_two_tiers,
                                        extent.descents == 0};
  }
}

}  // namespace

void sort_rows(SortEntry* entries, int64_t rows, int32_t columns, const Sorted& sorted,
               Call& call) {
  const DeviceGuard guard(call.device());
  launch(sort_row, {rows, kThreads, sizeof(SortShared)}, call,
         {entries, call.allocate<SortEntry>(rows * columns), columns, sorted});
}

}  // namespace attention_grid::cuda
