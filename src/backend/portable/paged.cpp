#include "backend/portable/policy.h"
#include "problem/paged/problem.h"

namespace attention_grid::AG_BACKEND {
namespace {

using paged::Copy;
using paged::MapKeys;

template <class RowChunk>
struct CopyChunk {
  Copy c;

  AG_INLINE void operator()(int64_t row, int64_t piece) const {
    const RowChunk chunk(c.extents, row, piece);
    const auto [b, h, i] = chunk.row();
    const int64_t length = c.table.length(b);
    const int64_t key = c.append ? length - c.extents.rows + i : i;
    if (key < 0 || key >= lesser<int64_t>(length, c.table.capacity)) return;
    if (c.new_lengths && length - key > c.new_lengths.integer(b, 0)) return;
    const int64_t named = c.table.page(b, static_cast<int32_t>(key));
    const int64_t page = c.table.nearest(named);
    if (c.append && page != named) return;

    Strided slot{c.pages.data, c.pages.dtype, 0, 0, 0, c.pages.column};
    slot.data = static_cast<uint8_t*>(slot.data) +
                c.pages.offset(page, h, key % c.table.page_size) * size_of(slot.dtype);
    using Real = typename RowChunk::Real;
    Real values[RowChunk::kSize];
    const Strided from = c.append ? c.tokens : slot;
    const Strided to = c.append ? slot : c.tokens;
    chunk.read(from, [&](int column, Real value) { values[column] = value; });
    chunk.write(to, [&](int column) { return values[column]; });
  }
};

void copy_pages(const Copy& copy, Call& call) {
  for_each_chunk<CopyChunk>(copy.pages.dtype, copy.extents, 1000, call, copy);
}

/// A GPU may load any slot of the map. A CPU reads only those in use, so it gets only those.
struct MapRun {
  static constexpr int32_t kRun = Policy::kOnHost ? 1024 : 1;
  MapKeys m;

  AG_INLINE void operator()(int64_t table, int64_t piece) const {
    if (table == 0 && piece == 0) *m.in_order = 0;
    const int64_t b = m.grid.b(table);
    const int64_t h = m.grid.h(table);
    const int32_t first = static_cast<int32_t>(piece) * kRun;
    const int32_t end =
        lesser(first + kRun, Policy::kOnHost ? m.plan.key_count(b, h) : m.plan.keys);
    Span page;  // Its keys; it spares neighbours a division.
    int32_t shift = 0;
    for (int32_t slot = first; slot < end; ++slot) {
      const int32_t key = m.plan.key_row(b, h, slot);
      if (!page.holds(key)) {
        page.begin = key - key % m.table.page_size;
        page.end = page.begin + m.table.page_size;
        shift =
            static_cast<int32_t>(m.table.nearest(m.table.page(b, key))) * m.page_rows - page.begin;
      }
      m.rows[table * m.plan.keys + slot] = key + shift;
    }
  }
};

void map_keys(const MapKeys& map, Call& call) {
  Policy(call).for_each(map.grid.count(), ceil_div(map.plan.keys, MapRun::kRun),
                        20.0 * MapRun::kRun, MapRun{map});
}

}  // namespace

template <>
paged::Kernels kernels() {
  return {copy_pages, map_keys};
}

}  // namespace attention_grid::AG_BACKEND
