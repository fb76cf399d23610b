// How the keys and values are stored, which need not be the type that kernels compute in.
#pragma once

#include "problem/paged/table.h"

namespace attention_grid {

/// The dtype of q chooses the kernels. They convert k and v as they load them, and read them where
/// they lie only if is_stored_as() allows it. Int8 rows (problem/quantize/format.h) and pages reach
/// only a forward kernel that `reads_any_source`.
struct KvSource {
  Strided k;
  Strided v;               ///< Absent, or of the dtype of `k`.
  paged::PageTable pages;  ///< If it has entries, the first axis of `k` and `v` counts pages.

  AG_INLINE DType dtype() const { return k.dtype; }
  AG_INLINE bool is_paged() const { return static_cast<bool>(pages.entries); }

  /// Whether the elements in memory are the values themselves, as numbers of `compute`.
  AG_INLINE bool is_stored_as(DType compute) const { return dtype() == compute; }

  /// Where a key's row starts in `tensor`, which is `k` or `v`.
  AG_INLINE int64_t offset(const Strided& tensor, int64_t b, int64_t head, int32_t key) const {
    if (!is_paged()) return tensor.offset(b, head, key);
    return tensor.offset(pages.nearest(pages.page(b, key)), head, key % pages.page_size);
  }

  /// How many of the `most` rows from `key` on are evenly spaced in `tensor`.
  AG_INLINE int32_t run(const Strided& tensor, int64_t b, int32_t key, int32_t most) const {
    if (!is_paged()) return most;
    int32_t count = pages.page_size - key % pages.page_size;
    if (tensor.batch == pages.page_size * tensor.row) {
      int64_t page = pages.page(b, key);
      while (count < most && pages.page(b, key + count) == ++page) count += pages.page_size;
    }
    return lesser(count, most);
  }
};

}  // namespace attention_grid
