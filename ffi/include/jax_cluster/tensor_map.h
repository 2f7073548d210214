// Describes a tensor to TMA, on the host, without linking to libcuda.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <string>

#include "jax_cluster/tensor_map_rules.h"

namespace jax_cluster {
namespace internal {

template <class Function>
Function DriverFunction(const char* name) {
  void* function = nullptr;
  const cudaError_t error = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return reinterpret_cast<Function>(error ? nullptr : function);
}

inline CUresult Encode(CUtensorMap* map, const Tensor& tensor, const Box& box) {
  static const auto encode = DriverFunction<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (!encode) return CUDA_ERROR_NOT_FOUND;
  std::vector<uint64_t> strides = ByteStrides(tensor);
  strides.push_back(0);  // Never a null pointer, even at rank 1.
  const std::vector<uint32_t> steps(tensor.shape.size(), 1);
  return encode(map, tensor.type, tensor.shape.size(), const_cast<void*>(tensor.base), tensor.shape.data(),
                strides.data(), box.shape.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, box.swizzle,
                box.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

inline CUresult Encode(CUtensorMap* map, const Tensor& tensor, const Im2colBox& box) {
  static const auto encode = DriverFunction<PFN_cuTensorMapEncodeIm2col_v12000>("cuTensorMapEncodeIm2col");
  if (!encode) return CUDA_ERROR_NOT_FOUND;
  std::vector<uint32_t> steps(box.steps.size() + 2, 1);
  std::copy(box.steps.begin(), box.steps.end(), steps.begin() + 1);
  return encode(map, tensor.type, tensor.shape.size(), const_cast<void*>(tensor.base), tensor.shape.data(),
                ByteStrides(tensor).data(), box.lower.data(), box.upper.data(), box.channels, box.pixels,
                steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, box.swizzle, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace internal

// Fills `map` for copies of a Box or an Im2colBox. Returns what went wrong, such as the rule that is broken,
// or an empty string. Safe during stream capture and from any thread.
template <class AnyBox>
[[nodiscard]] std::string MakeTensorMap(CUtensorMap* map, const Tensor& tensor, const AnyBox& box) {
  if (std::string rule = BrokenRule(tensor, box); !rule.empty()) return rule;
  const CUresult error = internal::Encode(map, tensor, box);
  if (error == CUDA_ERROR_NOT_FOUND) return "tensor maps need a driver for CUDA 12 or later";
  return error ? "the driver refused the tensor map, with error " + std::to_string(error) : "";
}

}  // namespace jax_cluster
