// The part of the runtime's interface that device.cu uses. driver.cpp implements it.
#pragma once

// NOLINTBEGIN(readability-identifier-naming): CUDA's own names.
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin
};

int cudaSetDevice(int device);
int cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device);
// NOLINTEND(readability-identifier-naming)
