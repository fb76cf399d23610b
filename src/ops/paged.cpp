#include "attention_grid/paged.h"

#include <optional>

#include "backend/backend.h"
#include "backend/isa_tag.h"
#include "core/scratch.h"
#include "ops/passes.h"
#include "ops/validate.h"
#include "problem/paged/problem.h"

namespace attention_grid {
namespace {

using paged::Copy;
using paged::PageTable;

constexpr const char* kOp = "paged_attention";

struct Pool {
  PageTable table;
  Strided k;
  Strided v;
  int64_t k_width;  // In elements,
  int64_t v_width;  // as is this.
};

Pool read_pool(const AttentionInputs& inputs, const Paging& paging, const Checker& check) {
  check.input("q", inputs.q, kFloats,
              {Axis::batch(), Axis::head("H"), Axis::row("Nq"), Axis::column("D")});
  const int64_t batch = check.within("the batch size of q", inputs.q.shape[0], 0, kMaxLength);
  check.within("the head dimension of q", inputs.q.shape[3], 0, kMaxHeadDim);
  const auto pages = [&](const char* name, const View& view, Axes axes) {
    // The pages of v may be a part of those of k, as in latent attention, so each is checked alone.
    if (paging.new_k) Checker(kOp, check.device()).output(name, view, {cached_dtype(inputs)}, axes);
    return check.input(name, view, {cached_dtype(inputs)}, axes);
  };
  Pool pool{};
  pool.k = pages("k", inputs.k,
                 {{"P", Axis::kAny, &Strided::batch},
                  Axis::head("Hkv"),
                  Axis::row("S"),
                  Axis::column("D", inputs.k.dtype == DType::i8 ? Axis::kAny : inputs.q.shape[3])});
  const int64_t* shape = inputs.k.shape;
  pool.v = pages("v", inputs.v,
                 {{"P", shape[0], &Strided::batch},
                  Axis::head("Hkv", shape[1]),
                  Axis::row("S", shape[2]),
                  Axis::column("Dv")});
  pool.k_width = shape[3];
  pool.v_width = inputs.v.shape[3];

  PageTable& table = pool.table;
  table.pages = check.within("the number of pages in k", shape[0], 0, kMaxLength);
  table.capacity = table.page_size = check.within("the page size of k", shape[2], 0, kMaxLength);
  if (paging.table) {
    table.entries =
        check.input("page_table", paging.table, kIntegers, {Axis::batch(batch), Axis::column("M")});
    const int64_t width =
        check.within("the width of page_table", paging.table.shape[1], 0, kMaxLength);
    table.capacity = check.within("the number of tokens that page_table spans",
                                  table.pages == 0 ? 0 : width * table.page_size, 0, kMaxLength);
  } else if (table.pages < batch) {
    check.fail("k", "have a page for each of q's " + std::to_string(batch) + " sequences",
               describe_shape(inputs.k));
  }
  if (inputs.kv_lengths) {
    table.lengths = check.input("kv_lengths", inputs.kv_lengths, kIntegers, {Axis::batch(batch)});
  }
  return pool;
}

// The pages with the shape of whole sequences. With a table, the result is checked and never read.
View as_sequences(View pages, int64_t batch, const PageTable& table) {
  pages.shape[0] = batch;
  pages.shape[2] = table.capacity;
  if (table.entries) pages.strides[0] = pages.strides[2] = 0;
  return pages;
}

void check_entries(const PageTable& table, int64_t batch, const Checker& check) {
  for (int64_t b = 0; check.on_host() && table.entries && b < batch; ++b) {
    for (int32_t key = 0; key < table.length(b); key += table.page_size) {
      check.within("each entry of page_table in use", table.page(b, key), 0, table.pages - 1);
    }
  }
}

struct Appends {
  Copy k;
  Copy v;
};

std::optional<Appends> read_appends(const Paging& paging, const Pool& pool, const Problem& p,
                                    const Checker& check) {
  if (!paging.new_k && !paging.new_v && !paging.new_lengths) return {};
  const Axis batch = Axis::batch(p.batch);
  const Axis heads = Axis::head("Hkv", p.kv_heads);
  const Strided k = check.input("new_k", paging.new_k, {p.kv.dtype()},
                                {batch, heads, Axis::row("n"), Axis::column("D", pool.k_width)});
  const int32_t rows = check.within("the rows of new_k", paging.new_k.shape[2], 0, kMaxLength);
  const Strided v =
      check.input("new_v", paging.new_v, {p.kv.dtype()},
                  {batch, heads, Axis::row("n", rows), Axis::column("Dv", pool.v_width)});
  const Strided counts = paging.new_lengths
                             ? check.input("new_lengths", paging.new_lengths, kIntegers, {batch})
                             : Strided{};
  for (int64_t b = 0; check.on_host() && b < p.batch; ++b) {
    const int32_t count =
        counts ? check.within("each of new_lengths", counts.integer(b, 0), 0, rows) : rows;
    check.within("each of kv_lengths, which counts the new tokens,", pool.table.length(b), count,
                 pool.table.capacity);
  }
  return Appends{{pool.table, pool.k, k, {p.batch, p.kv_heads, rows, pool.k_width}, true, counts},
                 {pool.table, pool.v, v, {p.batch, p.kv_heads, rows, pool.v_width}, true, counts}};
}

void copy(const Copy& rows, Call& call) {
  if (rows.extents.columns > 0) Backend(call).kernels<paged::Kernels>().copy(rows, call);
}

Strided gathered(const Problem& p, const PageTable& table, const Strided& pages, int64_t width,
                 Call& call) {
  const Extents extents{p.batch, p.kv_heads, table.capacity, width};
  const Strided tokens = allocate_tensor(pages.dtype, extents, call);
  copy({table, pages, tokens, extents, false, {}}, call);
  return tokens;
}

// The pages as one run of rows that all sequences share.
Strided as_rows(Strided pages, const PageTable& table) {
  if (table.page_size == 1) pages.row = pages.batch;
  pages.batch = 0;
  return pages;
}

// How many rows apart the pages of both k and v lie, if a key map can say that.
std::optional<int32_t> page_rows(const Pool& pool) {
  const PageTable& table = pool.table;
  if (table.page_size == 1 || table.pages <= 1) return table.page_size;
  if (pool.k.row <= 0) return {};
  const int64_t rows = pool.k.batch / pool.k.row;
  if (rows * pool.k.row != pool.k.batch || rows * pool.v.row != pool.v.batch || rows < 0 ||
      rows > (kMaxLength - table.page_size) / table.pages) {
    return {};
  }
  return static_cast<int32_t>(rows);
}

// Makes the page table part of the plan's key map, which is then no permutation. Biases and dropout
// take a key's row for its position, so they need the keys gathered.
bool run_on_key_map(Problem p, const Pool& pool, const Planner& planner, Call& call) {
  const std::optional<int32_t> rows = page_rows(pool);
  if (!rows || planner.passes() > 1 || p.plan.keys == 0 || p.reads_positions()) {
    return false;
  }
  const Call::Scope scope(call);
  p.kv.k = as_rows(pool.k, pool.table);
  p.kv.v = as_rows(pool.v, pool.table);
  p.plan = planner.plan(0, call);
  if (!engine_for(p, call).follows_key_map(p)) return false;

  const bool by_head = (p.plan.key_rows.head | p.plan.key_counts.head) != 0;
  const TableGrid grid{p.batch, by_head ? p.heads : 1};
  auto* map = call.allocate<int32_t>(grid.count() * p.plan.keys + 1);
  int32_t* in_order = map + grid.count() * p.plan.keys;
  Backend(call).kernels<paged::Kernels>().map_keys({pool.table, p.plan, grid, *rows, map, in_order},
                                                   call);
  p.plan.key_rows = grid.table<const int32_t>(map, p.plan.keys);
  p.plan.keys_in_order = {in_order};
  engine_for(p, call).forward(p, call);
  return true;
}

// Plans have as many keys for each sequence as the longest has. So that one long sequence among
// many short ones does not make them quadratic, neighbours of like lengths are planned on their
// own.
void run_by_length(const Problem& whole, const Planner& planner, Call& call) {
  constexpr int64_t kFreePadding = 4096;  // Planning these keys takes as long as a call does.
  const PageTable& table = whole.kv.pages;
  for (int64_t first = 0, count = 0; first < whole.batch; first += count) {
    int64_t longest = 0;
    int64_t total = 0;
    for (count = 0; first + count < whole.batch; ++count) {
      const int64_t length = table.length(first + count);
      total += length;
      if ((count + 1) * greater(longest, length) > 2 * total + kFreePadding) break;
      longest = greater(longest, length);
    }
    Problem part = whole;
    part.batch = count;
    for (Strided* tensor : {&part.q, &part.out, &part.lse, &part.stats, &part.mods.bias,
                            &part.mods.slopes, &part.kv.pages.entries, &part.kv.pages.lengths}) {
      *tensor = from_batch(*tensor, first);
    }
    const Call::Scope scope(call);
    run_passes(part, planner.of_sequences(first, count, longest), call);
  }
}

}  // namespace

void paged_attention(const AttentionInputs& inputs, const Paging& paging,
                     const AttentionOutputs& outputs, const Context& context) {
  const Checker check(kOp, inputs.q.device);
  const Pool pool = read_pool(inputs, paging, check);
  AttentionInputs whole = inputs;
  whole.k = as_sequences(inputs.k, inputs.q.shape[0], pool.table);
  whole.v = as_sequences(inputs.v, inputs.q.shape[0], pool.table);
  Problem p = validate_cached(whole, outputs, check);
  const Planner planner(whole, score_extents(p), check);
  check_entries(pool.table, p.batch, check);
  const std::optional<Appends> appends = read_appends(paging, pool, p, check);

  if (check.shapes_only()) return;
  Call call = Backend::begin(context, check.device());
  if (appends) {
    copy(appends->k, call);
    copy(appends->v, call);
  }
  if (has_no_queries(p)) return;
  if (!paging.table) {
    run_passes(p, planner, call);
  } else if (engine_for(p, call).reads_any_source) {
    p.kv = {pool.k, pool.v, pool.table};
    // Dropout depends on a sequence's place in the batch.
    if (check.on_host() && planner.pays_for_padding() && p.dropout == 0) {
      run_by_length(p, planner, call);
    } else {
      run_passes(p, planner, call);
    }
  } else if (!run_on_key_map(p, pool, planner, call)) {
    p.kv.k = gathered(p, pool.table, pool.k, pool.k_width, call);
    p.kv.v = gathered(p, pool.table, pool.v, pool.v_width, call);
    run_passes(p, planner, call);
  }
  tag_isa(p.stats, p.stats_extents(), call);
}

}  // namespace attention_grid
