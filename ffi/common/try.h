#pragma once

#include <cuda_runtime_api.h>

#include <string>

// Returns a message from the enclosing function if a call into the CUDA runtime fails.
#define JAX_CLUSTER_TRY(call) \
  if (const cudaError_t error = (call)) return std::string(#call ": ") + cudaGetErrorString(error)
