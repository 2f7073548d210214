#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "im2col/params.h"

namespace jax_cluster::im2col {

// Enqueues a call that has passed the handler's checks. Returns an error message, empty on success.
std::string Launch(const Params& p, cudaStream_t stream);

}  // namespace jax_cluster::im2col
