// The plans of `selected` for the CPU's engine. See Selection.
#include <algorithm>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "plan/mask_expr.h"

namespace attention_grid {
namespace {

/// One worker's means to put the indices of a row in rising order, each once.
class RowSorter {
 public:
  RowSorter(const Rule& rule, Call& call)
      : rule_(rule),
        words_(ceil_div(ceil_div(rule.keys, rule.numbers[0]), kCell)),
        by_bits_(words_ <= int64_t{8} * rule.numbers[1]),
        blocks_(call.allocate<int32_t>(rule.numbers[1])),
        bits_(call.allocate<uint64_t>(by_bits_ ? words_ : 0)) {
    if (by_bits_) std::fill_n(bits_, words_, 0);
  }

  /// Those that hold a key of `band`. Valid until the next call.
  std::span<const int32_t> operator()(const Query& query, Span band) const {
    if (band.empty() || rule_.numbers[1] == 0) return {};
    const Strided indices = rule_.first;
    const int64_t low = band.begin / rule_.numbers[0];
    const int64_t high = (band.end - 1) / rule_.numbers[0];
    int32_t* end = blocks_ + rule_.numbers[1];
    if (indices.dtype == DType::i32) {
      copy_row(indices.at<int32_t>(query.b, query.h, query.row), indices.column);
    } else {
      copy_row(indices.at<int64_t>(query.b, query.h, query.row), indices.column);
    }
    if (rises(blocks_, end)) {
      return {std::lower_bound(blocks_, end, low), std::upper_bound(blocks_, end, high)};
    }
    int32_t* kept = blocks_;
    for (const int32_t block : std::span(blocks_, end)) {
      *kept = block;
      kept += low <= block && block <= high ? 1 : 0;
    }
    end = kept;
    if (rises(blocks_, end)) return {blocks_, end};
    if (!by_bits_) {
      std::sort(blocks_, end);
      return {blocks_, std::unique(blocks_, end)};
    }
    for (const int32_t block : std::span(blocks_, end))
      bits_[block / kCell] |= uint64_t{1} << block % kCell;
    end = blocks_;
    for (int32_t word = 0; word < words_; ++word) {
      for (uint64_t bits = std::exchange(bits_[word], 0); bits != 0; bits &= bits - 1) {
        *end++ = word * kCell + lowest_bit(bits);
      }
    }
    return {blocks_, end};
  }

 private:
  void copy_row(const auto* from, int64_t step) const {
    for (int32_t i = 0, count = rule_.numbers[1]; i < count; ++i)
      blocks_[i] = static_cast<int32_t>(from[i * step]);
  }

  /// It has no early exit, so that it runs on vectors.
  static bool rises(const int32_t* begin, const int32_t* end) {
    int32_t falls = 0;
    for (int64_t i = 1; i < end - begin; ++i) falls |= begin[i - 1] >= begin[i] ? 1 : 0;
    return falls == 0;
  }

  const Rule& rule_;
  int32_t words_;
  bool by_bits_;
  int32_t* blocks_;
  uint64_t* bits_;
};

/// Calls `prepare(workers)`, and then `visit(worker, table, rows, sorter)` for each chunk of
/// queries.
template <class Prepare, class Visit>
void for_each_chunk(const PlanSpec& spec, int32_t chunk, Call& call, const Prepare& prepare,
                    const Visit& visit) {
  const int32_t chunks = ceil_div(spec.band.queries, chunk);
  const int64_t tasks = spec.grid.count() * chunks;
  const int workers = call.workers_for(tasks, 200.0 * static_cast<double>(spec.grid.count()) *
                                                  spec.band.queries * spec.leaders[0].numbers[1]);
  const Call::Scope scope(call);
  prepare(workers);
  std::vector<RowSorter> sorters;
  sorters.reserve(workers);
  for (int i = 0; i < workers; ++i) sorters.emplace_back(spec.leaders[0], call);
  call.for_each(workers, tasks, [&](int worker, int64_t task) {
    visit(worker, task / chunks, piece_of(task % chunks, chunk, spec.band.queries),
          sorters[worker]);
  });
}

/// Calls `visit(query, block, keys)` with the part within the band of each block that a row has
/// selected.
template <class Visit>
void for_each_block(const PlanSpec& spec, int64_t table, int32_t row, const RowSorter& sorter,
                    const Visit& visit) {
  const int32_t size = spec.leaders[0].numbers[0];
  const Query query = query_in_row(spec.band, spec.grid.b(table), spec.grid.h(table), row);
  const Span band = spec.band.row_spans(query.b, query.h, row).near;
  for (const int32_t block : sorter(query, band))
    visit(query, block, overlap(band, {block * size, (block + 1) * size}));
}

/// Calls `visit(run, bits)` for each cell that `keys` touch, with what the other rules leave of it.
template <class Visit>
void for_each_run(const MaskProgram& rest, const Query& query, Span keys, const Visit& visit) {
  while (!keys.empty()) {
    const Span run = overlap(keys, {0, (keys.begin / kCell + 1) * kCell});
    visit(run, rest.bits(query, run));
    keys.begin = run.end;
  }
}

/// Writes the keys that a row sees in rising order, and returns their number.
int32_t write_list(const PlanSpec& spec, int64_t table, int32_t row, const RowSorter& sorter,
                   int32_t* list) {
  if (spec.rest.rule_count == 0 && spec.leaders[0].numbers[0] == 1) {
    const Query query = query_in_row(spec.band, spec.grid.b(table), spec.grid.h(table), row);
    const std::span<const int32_t> keys =
        sorter(query, spec.band.row_spans(query.b, query.h, row).near);
    std::copy(keys.begin(), keys.end(), list);
    return static_cast<int32_t>(keys.size());
  }
  int32_t count = 0;
  for_each_block(spec, table, row, sorter, [&](const Query& query, int32_t, Span keys) {
    if (spec.rest.rule_count == 0) {
      for (int32_t key = keys.begin; key < keys.end; ++key) list[count++] = key;
      return;
    }
    for_each_run(spec.rest, query, keys, [&](Span run, uint64_t bits) {
      for (; bits != 0; bits &= bits - 1) list[count++] = run.begin + lowest_bit(bits);
    });
  });
  return count;
}

Plan list_keys(const PlanSpec& spec, Call& call) {
  constexpr int32_t kChunk = 8;
  Plan plan = spec.band;
  const int32_t length = greater(spec.leaders[0].numbers[0] * spec.leaders[0].numbers[1], 1);
  const int64_t stride = int64_t{plan.queries} * length;
  auto* lists = call.allocate<int32_t>(spec.grid.count() * stride);
  auto* spans = call.allocate<RowSpans>(spec.grid.count() * plan.queries);
  for_each_chunk(
      spec, kChunk, call, [](int) {},
      [&](int, int64_t table, Span rows, const RowSorter& sorter) {
        for (int32_t row = rows.begin; row < rows.end; ++row) {
          int32_t* list = lists + table * stride + int64_t{row} * length;
          const int32_t count = write_list(spec, table, row, sorter, list);
          std::fill(list + count, list + length, 0);
          spans[table * plan.queries + row] = {{0, count}, {}};
        }
      });
  plan.key_rows = spec.grid.table<const int32_t>(lists, stride);
  plan.spans = spec.grid.table<const RowSpans>(spans, plan.queries);
  plan.selection = {length, 0, 0, kChunk};
  return plan;
}

// A chunk should bring a few panels of queries to each block, and no more than stay in cache.
int32_t chunk_for(const PlanSpec& spec, int32_t blocks, int32_t choices) {
  constexpr int64_t kMembersPerBlock = 192;
  constexpr int64_t kMostMembers = 8192;
  const int64_t fold = spec.grid.heads == 1 ? spec.group : 1;
  const int64_t members = lesser(kMembersPerBlock * blocks / choices, kMostMembers);
  const int64_t chunks =
      ceil_div<int64_t>(spec.band.queries, greater<int64_t>(members / fold, 256));
  return static_cast<int32_t>(ceil_div<int64_t>(spec.band.queries, chunks));
}

Plan list_queries(const PlanSpec& spec, Call& call) {
  Plan plan = spec.band;
  const int32_t size = spec.leaders[0].numbers[0];
  const int32_t choices = greater(spec.leaders[0].numbers[1], 1);
  const int32_t blocks = ceil_div(plan.keys, size);
  const int32_t chunk = chunk_for(spec, blocks, choices);
  const int32_t stride = plan.queries * (choices + 1);
  const int32_t words =
      spec.rest.rule_count == 0 ? 0 : ceil_div(size, kCell) + (size % kCell == 0 ? 0 : 1);
  auto* query_rows = call.allocate<int32_t>(spec.grid.count() * stride);
  auto* spans = call.allocate<RowSpans>(spec.grid.count() * stride);
  auto* bitmaps = call.allocate<uint64_t>(spec.grid.count() * stride * words);
  int32_t* counters = nullptr;
  const auto prepare = [&](int workers) {
    counters = call.allocate<int32_t>(int64_t{workers} * blocks);
  };
  for_each_chunk(spec, chunk, call, prepare,
                 [&](int worker, int64_t table, Span rows, const RowSorter& sorter) {
                   const int64_t first = table * stride + int64_t{rows.begin} * (choices + 1);
                   const int32_t leads = rows.end - rows.begin;
                   const int32_t slots = leads * (choices + 1);
                   std::fill_n(spans + first, slots, RowSpans{});
                   std::fill_n(bitmaps + first * words, int64_t{slots} * words, 0);
                   for (int32_t i = 0; i < slots; ++i)
                     query_rows[first + i] = rows.begin + (i < leads ? i : 0);

                   // A counting sort by block.
                   int32_t* next = counters + int64_t{worker} * blocks;
                   std::fill_n(next, blocks, 0);
                   for (int32_t row = rows.begin; row < rows.end; ++row) {
                     for_each_block(spec, table, row, sorter,
                                    [&](const Query&, int32_t block, Span) { ++next[block]; });
                   }
                   std::exclusive_scan(next, next + blocks, next, leads);
                   for (int32_t row = rows.begin; row < rows.end; ++row) {
                     for_each_block(
                         spec, table, row, sorter,
                         [&](const Query& query, int32_t block, Span keys) {
                           const int64_t slot = first + next[block]++;
                           query_rows[slot] = row;
                           spans[slot].near = keys;
                           if (words == 0) return;
                           for_each_run(spec.rest, query, keys, [&](Span run, uint64_t bits) {
                             bitmaps[slot * words + run.begin / kCell - keys.begin / kCell] =
                                 bits << run.begin % kCell;
                           });
                         });
                   }
                 });
  plan.query_rows = spec.grid.table<const int32_t>(query_rows, stride);
  plan.spans = spec.grid.table<const RowSpans>(spans, stride);
  if (words != 0) plan.cells = {query_rows};
  plan.bitmaps = bitmaps;
  plan.span_words = words;
  plan.selection = {0, choices, size, chunk};
  return plan;
}

}  // namespace

Plan build_selection(const PlanSpec& spec, Call& call) {
  return spec.form == PlanSpec::Form::key_lists ? list_keys(spec, call) : list_queries(spec, call);
}

}  // namespace attention_grid
