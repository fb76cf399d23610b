// How the keys and values are stored, which need not be the type that kernels compute in.
#pragma once

#include "core/portable.h"

namespace attention_grid {

/// The dtype of q chooses the kernels. They convert k and v as they load them, and read them where
/// they lie only if is_stored_as() allows it.
struct KvSource {
  Strided k;
  Strided v;  ///< Absent, or of the dtype of `k`.

  AG_INLINE DType dtype() const { return k.dtype; }

  /// Whether the elements in memory are the values themselves, as numbers of `compute`.
  AG_INLINE bool is_stored_as(DType compute) const { return dtype() == compute; }
};

}  // namespace attention_grid
