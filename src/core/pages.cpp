#include "core/pages.h"

#include <cstring>
#include <span>

#include "core/huge_pages.h"

namespace attention_grid {

void touch_pages(const Strided* outputs, int count, Extents extents, int workers,
                 const Call& call) {
  if (workers <= 2) return;  // Two lose more by finding the cleared pages out of their caches.
  constexpr auto kPage = static_cast<int64_t>(kHugePage);
  const int64_t rows = extents.batch * extents.rows;
  std::vector<std::span<char>> elements;
  for (const Strided& x : std::span(outputs, count)) {
    const int64_t size = size_of(x.dtype);
    if (!x || x.row <= 0 || (extents.heads > 1 && x.head > x.row)) continue;
    const int64_t step = greater<int64_t>(kPage / (x.row * size), 1);
    for (int64_t row = 0; row < rows && rows >= 2 * step; row += step) {
      const int64_t offset = x.offset(row / extents.rows, 0, row % extents.rows);
      elements.emplace_back(static_cast<char*>(x.data) + offset * size, size);
    }
  }
  if (elements.empty()) return;
  call.for_each(workers, std::ssize(elements), [&](int /*worker*/, int64_t i) {
    std::memset(elements[i].data(), 0, elements[i].size());
  });
}

}  // namespace attention_grid
