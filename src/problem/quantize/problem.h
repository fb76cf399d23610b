// Conversions between rows of floats and int8 rows.
#pragma once

#include "core/call.h"
#include "problem/quantize/format.h"

namespace attention_grid {

struct Int8Conversion {
  Strided floats;
  Strided int8;
  Extents extents;  ///< Of `floats`.
  Int8Format format;
};

struct QuantizeKernels {
  void (*quantize)(const Int8Conversion&, Call&);
  void (*dequantize)(const Int8Conversion&, Call&);
};

}  // namespace attention_grid
