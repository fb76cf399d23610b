// Each source of this folder is compiled for every back end, into that back end's namespace,
// AG_BACKEND. There `Policy` supplies the primitives of core/policy.h.
#pragma once

#include "backend/backend.h"

#ifdef AG_ON_CUDA
#include "backend/cuda/policy.h"
#define AG_BACKEND cuda
#else
#include "backend/cpu/policy.h"
#define AG_BACKEND cpu
#endif
