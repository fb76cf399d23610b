#include "backend/portable/policy.h"
#include "problem/paged/problem.h"

namespace attention_grid::AG_BACKEND {
namespace {

using paged::Copy;
using paged::MapKeys;

/// Copies up to kCount elements of a row, which are never interpreted.
template <class Element>
struct CopyPiece {
  static constexpr int kCount = Policy::kOnHost ? 256 : 16 / sizeof(Element);
  Copy c;

  struct alignas(16) Whole {
    Element elements[kCount];
  };

  AG_INLINE void operator()(int64_t row, int64_t piece) const {
    const auto [b, h, i] = RowIndex(c.extents, row);
    const int64_t length = c.table.length(b);
    const int64_t key = c.append ? length - c.extents.rows + i : i;
    if (key < 0 || key >= lesser<int64_t>(length, c.table.capacity)) return;
    if (c.new_lengths && length - key > c.new_lengths.integer(b, 0)) return;
    const int64_t named = c.table.page(b, static_cast<int32_t>(key));
    const int64_t page = c.table.nearest(named);
    if (c.append && page != named) return;

    const int64_t first = piece * kCount;
    const int64_t count = lesser<int64_t>(kCount, c.extents.columns - first);
    auto* slot = c.pages.at<Element>(page, h, key % c.table.page_size, first);
    auto* token = c.tokens.at<Element>(b, h, i, first);
    const Element* from = c.append ? token : slot;
    Element* to = c.append ? slot : token;
    const bool adjacent = c.pages.column == 1 && c.tokens.column == 1;
    const auto addresses =
        reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from);
    if (Policy::kOnHost && adjacent) {
      memcpy(to, from, count * sizeof(Element));
    } else if (adjacent && count == kCount && addresses % alignof(Whole) == 0) {
      *reinterpret_cast<Whole*>(to) = *reinterpret_cast<const Whole*>(from);
    } else {
      const int64_t from_step = c.append ? c.tokens.column : c.pages.column;
      const int64_t to_step = c.append ? c.pages.column : c.tokens.column;
      for (int64_t j = 0; j < count; ++j) to[j * to_step] = from[j * from_step];
    }
  }
};

template <class Element>
void copy_as(const Copy& copy, Call& call) {
  Policy(call).for_each(copy.extents.row_count(),
                        ceil_div<int64_t>(copy.extents.columns, CopyPiece<Element>::kCount), 1000,
                        CopyPiece<Element>{copy});
}

void copy_pages(const Copy& copy, Call& call) {
  const int size = size_of(copy.pages.dtype);
  if (size == 1) return copy_as<uint8_t>(copy, call);
  if (size == 2) return copy_as<uint16_t>(copy, call);
  (size == 4 ? copy_as<uint32_t> : copy_as<uint64_t>)(copy, call);
}

struct MapKey {
  MapKeys m;

  AG_INLINE void operator()(int64_t table, int64_t slot) const {
    if (table == 0 && slot == 0) *m.in_order = 0;
    const int64_t b = m.grid.b(table);
    const int32_t key = m.plan.key_row(b, m.grid.h(table), static_cast<int32_t>(slot));
    const auto page = static_cast<int32_t>(m.table.nearest(m.table.page(b, key)));
    m.rows[table * m.plan.keys + slot] = page * m.page_rows + key % m.table.page_size;
  }
};

void map_keys(const MapKeys& map, Call& call) {
  Policy(call).for_each(map.grid.count(), map.plan.keys, 20, MapKey{map});
}

}  // namespace

template <>
paged::Kernels kernels() {
  return {copy_pages, map_keys};
}

}  // namespace attention_grid::AG_BACKEND
