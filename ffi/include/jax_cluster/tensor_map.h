// Describes a tensor to TMA, on the host, without linking to libcuda.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <cstdint>

namespace jax_cluster {

// Axes are listed innermost first. The innermost is dense, so `byte_strides` starts at the second.
// `base` and the strides must be multiples of 16 bytes. Safe during stream capture and from any thread.
template <int kRank>
CUresult EncodeTensorMap(CUtensorMap* map, const void* base, CUtensorMapDataType type,
                         const uint64_t (&shape)[kRank], const uint64_t* byte_strides,
                         const uint32_t (&box)[kRank], CUtensorMapSwizzle swizzle) {
  static_assert(1 <= kRank && kRank <= 5);
  static const auto encode = [] {
    void* function = nullptr;
    const cudaError_t error =
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(error ? nullptr : function);
  }();
  if (!encode) return CUDA_ERROR_NOT_FOUND;
  const uint32_t steps[] = {1, 1, 1, 1, 1};
  return encode(map, type, kRank, const_cast<void*>(base), shape, byte_strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace jax_cluster
