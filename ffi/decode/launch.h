#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "decode/params.h"

namespace jax_cluster::decode {

// Enqueues a call that has passed the checks of tiling.h; `append` is null unless it is a step.
// Allocates nothing, keeps no state and never synchronises. Returns an error message, empty on success.
std::string Launch(const Params& p, const AppendParams* append, cudaStream_t stream);

// The same for KVCache.append, which needs no tiling.
std::string LaunchWrite(const Params& p, const AppendParams& append, cudaStream_t stream);

}  // namespace jax_cluster::decode
