// A pattern crosses the op boundary as integers and tensors, which is all that a graph can hold.
#pragma once

#include "attention_grid/pattern.h"
#include "reader.h"

namespace attention_grid::python {

/// Reads one list from `options`, with four integers for each node: its kind, its two numbers and
/// how many items of `tensors` it takes.
Pattern read_pattern(Reader& tensors, Reader& options);

}  // namespace attention_grid::python
