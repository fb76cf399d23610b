// What this build can do on this machine.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "attention_grid/view.h"

namespace attention_grid {

/// The instruction sets that this processor can run: any of "avx512_bf16", "avx512", "avx2",
/// "neon_bf16", "neon" and "baseline".
std::vector<std::string> available_isas();

/// The one in use: the fastest, unless use_isa() or the variable ATTENTIONGRID_ISA names another.
std::string current_isa();

/// Throws unless `name` is available. A gradient keeps the instruction set of its forward pass.
void use_isa(std::string_view name);

/// Whether the library was built with its CUDA kernels.
bool built_with_cuda();

/// The two limits that benchmarks compare against. Each runs on the calling thread.
namespace probes {

/// Runs `rounds` rounds of independent multiply-adds, with the instruction that the kernels use
/// for `dtype`, and returns the number of floating-point operations done.
double multiply_add(DType dtype, std::int64_t rounds);

/// Reads `count` floats and returns their sum.
float read(const float* data, std::int64_t count);

}  // namespace probes
}  // namespace attention_grid
