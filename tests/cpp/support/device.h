// Where the tests run. A back end links the suite with its own definitions of these functions.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "attention_grid/context.h"

namespace attention_grid::test {

Device test_device();

/// What ops are called with, unless a test brings its own.
Context test_context();

/// Memory of test_device() that the host can read and write, aligned as an Allocator's must be.
void* allocate_memory(std::size_t bytes);
void free_memory(void* block);

/// Returns once the results of earlier ops can be read.
void synchronize();

bool supports(DType dtype);

/// The sets of kernels that must all pass, such as the CPU's instruction sets.
std::vector<std::string> kernel_sets();
void use_kernel_set(const std::string& name);

}  // namespace attention_grid::test
