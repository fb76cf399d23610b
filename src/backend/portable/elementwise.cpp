// Work in which no element depends on another.
#include "backend/portable/policy.h"

namespace attention_grid::AG_BACKEND {
namespace {

template <class RowChunk>
struct Fill {
  Strided tensor;
  Extents extents;
  double value;

  AG_INLINE void operator()(int64_t row, int64_t piece) const {
    const auto real = static_cast<typename RowChunk::Real>(value);
    RowChunk(extents, row, piece).write(tensor, [real](int /*column*/) { return real; });
  }
};

template <class RowChunk>
struct Add {
  Strided sum;
  Strided term;
  Extents extents;

  AG_INLINE void operator()(int64_t row, int64_t piece) const {
    using Real = typename RowChunk::Real;
    const RowChunk chunk(extents, row, piece);
    Real values[RowChunk::kSize];
    chunk.read(sum, [&](int i, Real value) { values[i] = value; });
    chunk.read(term, [&](int i, Real value) { values[i] += value; });
    chunk.write(sum, [&](int i) { return values[i]; });
  }
};

struct AddWidened {
  Strided sum;
  Strided term;
  Extents extents;

  AG_INLINE void operator()(int64_t row, int64_t column) const {
    const RowIndex at(extents, row);
    static_cast<float*>(sum.data)[at.in(sum, column)] +=
        load_real<float>(term, at.in(term, column));
  }
};

void fill(const Strided& tensor, Extents extents, double value, Call& call) {
  for_each_chunk<Fill>(tensor.dtype, extents, 500, call, tensor, extents, value);
}

void add(const Strided& sum, const Strided& term, Extents extents, Call& call) {
  if (sum.dtype != term.dtype) {
    return Policy(call).for_each(extents.row_count(), extents.columns, 100,
                                 AddWidened{sum, term, extents});
  }
  for_each_chunk<Add>(sum.dtype, extents, 1000, call, sum, term, extents);
}

}  // namespace

template <>
ElementwiseKernels kernels() {
  return {fill, add};
}

}  // namespace attention_grid::AG_BACKEND
