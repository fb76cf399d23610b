// An op's call on PyTorch's tensors. Each group of arguments is a tuple in the schema's order.
#pragma once

#include "reader.h"

namespace attention_grid::python {

/// From the backward pass of an op that has none.
struct NoGradient {};

/// Whether a kernel that reads the tensors' memory sees their values. Items may be None.
/// Subclasses, wrappers of torch.func, lazily negated or lazily zero tensors and other devices need
/// PyTorch's dispatcher.
bool are_plain(const nb::tuple& tensors);

/// Every result, with None for the optional ones past the first `count`. With `records`, those that
/// the backward function reads are there too. Without it, an option "precision" that is None
/// follows PyTorch's setting.
nb::tuple forward(const schema::Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                  std::size_t count, bool records);

/// The results of forward(), or, if a gradient is needed, `record((results, options, count),
/// *tensors)` without the optional tensors that are left out at the end.
///
/// It returns None, having done nothing, unless the tensors are plain, the required ones are there
/// and only differentiable ones need a gradient. Unless the call `is_prepared`, it also does so if
/// Operator.prepare may have a tensor to convert or a seed to draw.
nb::object try_forward(const schema::Schema& schema, const nb::tuple& tensors,
                       const nb::tuple& options, std::size_t count, nb::handle record,
                       bool is_prepared);

/// A gradient for each of the `selected` tensors, and None for the others.
nb::tuple backward(const schema::Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                   const nb::tuple& results, const nb::tuple& upstream, const nb::list& selected);

/// The whole backward function of the node that try_forward() records, from its saved results and
/// tensors and its `needs_input_grad`. It returns None, having done nothing, unless the tensors are
/// plain, the first result has a gradient and no graph is being recorded.
nb::object try_backward(const schema::Schema& schema, const nb::tuple& saved,
                        const nb::tuple& options, const nb::tuple& upstream,
                        const nb::tuple& needed);

/// Writes to tensors of the caller: to `gradients` if there are any, and else to `results`. With
/// `directions`, each a tuple of tangents, it computes the tangent of that pass, and writes that of
/// the forward pass to `upstream`.
void run_into(const schema::Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
              const nb::tuple& results, const nb::tuple& upstream, const nb::tuple& gradients,
              const nb::args& directions);

}  // namespace attention_grid::python
