// What AttentionGrid.schema.Signature.bind does, for eager calls. That one is what compilers trace,
// and it says what is wrong with the arguments that this one passes over.
#pragma once

#include <optional>

#include "reader.h"

namespace attention_grid::python {

struct Bound {
  nb::tuple tensors;  ///< Without the optional ones that are left out at the end.
  nb::tuple options;
};

/// Nothing for an unknown name, a pattern that is none, or a dropout, which needs a seed.
std::optional<Bound> bind(const schema::Schema& schema, const nb::dict& defaults,
                          const nb::dict& arguments);

/// A new tuple, whose items are still to be replaced.
nb::tuple nones(std::size_t count);

}  // namespace attention_grid::python
