// An op's call on PyTorch's tensors. Each group of arguments is a tuple in the schema's order.
#pragma once

#include "reader.h"

namespace attention_grid::python {

/// From the backward pass of an op that has none.
struct NoGradient {};

/// Every result, with None for the optional ones past the first `count`. With `records`, those that
/// the backward function reads are there too.
nb::tuple forward(const schema::Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                  std::size_t count, bool records);

/// A whole call, by the names in `defaults`: the inputs, "more" and the options. It returns the
/// results of forward(), or if a gradient is needed `record(results, tensors, options, count)`.
///
/// An option "precision" that is None follows `allows_tf32()`.
///
/// It returns None, having done nothing, if an argument has to be converted or refused first, or if
/// a tensor needs PyTorch's dispatcher.
nb::object try_call(const schema::Schema& schema, const nb::dict& defaults,
                    const nb::dict& arguments, std::size_t count, nb::handle record,
                    nb::handle allows_tf32);

/// A gradient for each of the `selected` tensors, and None for the others.
nb::tuple backward(const schema::Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                   const nb::tuple& results, const nb::tuple& upstream, const nb::list& selected);

/// Writes to tensors of the caller: to `gradients` if there are any, and else to `results`.
void run_into(const schema::Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
              const nb::tuple& results, const nb::tuple& upstream, const nb::tuple& gradients);

/// The tangent along `directions`, a tuple of tuples: of the backward pass if there are
/// `gradients`, to which it is written, and else of the forward pass, which is written to
/// `upstream`.
void tangent_into(const schema::Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                  const nb::tuple& results, const nb::tuple& upstream, const nb::tuple& gradients,
                  const nb::tuple& directions);

}  // namespace attention_grid::python
