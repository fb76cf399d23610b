// The part of the driver's interface that the back end uses. driver.cpp implements it.
#pragma once

#include <cstdint>

// NOLINTBEGIN(readability-identifier-naming): CUDA's own names.
using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
using CUcontext = struct CUctx_st*;

struct alignas(64) CUtensorMap {
  uint64_t opaque[16];
};

enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };

enum TensorMapOption {
  CU_TENSOR_MAP_DATA_TYPE_UINT16,
  CU_TENSOR_MAP_INTERLEAVE_NONE,
  CU_TENSOR_MAP_SWIZZLE_128B,
  CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
};

CUresult cuCtxGetCurrent(CUcontext* context);
CUresult cuCtxSetCurrent(CUcontext context);
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, TensorMapOption type, cuuint32_t rank, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                TensorMapOption interleave, TensorMapOption swizzle,
                                TensorMapOption promotion, TensorMapOption fill);
// NOLINTEND(readability-identifier-naming)
