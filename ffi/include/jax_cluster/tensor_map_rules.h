// What a tensor map describes, and the rules that it must keep. Needs no driver. Axes are innermost first.
#pragma once

#include <cuda.h>  // Types only.

#include <cstdint>
#include <string>
#include <vector>

namespace jax_cluster {

// An array in global memory.
struct Tensor {
  const void* base;
  CUtensorMapDataType type;
  std::vector<uint64_t> shape;
  std::vector<uint64_t> byte_strides = {};  // From the second axis on, as the first is dense. Empty: all are.
};

// What one tiled copy moves.
struct Box {
  std::vector<uint32_t> shape;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_NONE;  // How much a miss brings into L2.
};

// What one im2col load moves out of a tensor [C, W, [H, [D,]] N]: `channels` channels of `pixels` pixels.
// These are visited W first, then on through the images, in a bounding box that runs on each spatial axis
// from `lower` to `size - 1 + upper` in `steps`. For a convolution, `lower` is minus the padding before,
// `upper` is the padding after minus `(window - 1) * dilation`, and `steps` are the strides.
struct Im2colBox {
  uint32_t channels, pixels;
  std::vector<int> lower, upper;
  std::vector<uint32_t> steps;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
};

namespace internal {

// 0 for the packed types, which Hopper lacks.
inline uint64_t ElementBytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
      return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_INT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ:
    case CU_TENSOR_MAP_DATA_TYPE_TFLOAT32:
    case CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ:
      return 4;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    case CU_TENSOR_MAP_DATA_TYPE_INT64:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64:
      return 8;
    default:
      return 0;
  }
}

inline std::vector<uint64_t> ByteStrides(const Tensor& tensor) {
  if (!tensor.byte_strides.empty()) return tensor.byte_strides;
  std::vector<uint64_t> strides;
  uint64_t stride = ElementBytes(tensor.type);
  for (size_t axis = 1; axis < tensor.shape.size(); ++axis) {
    const uint64_t size = tensor.shape[axis - 1];
    strides.push_back(stride = size && stride > UINT64_MAX / size ? UINT64_MAX : stride * size);
  }
  return strides;
}

// Remembers the first rule that is broken.
class Rules {
 public:
  template <class T>
  void Require(bool kept, const char* rule, T value, int axis = -1) {
    if (kept || !broken_.empty()) return;
    broken_ =
        rule + ("; got " + std::to_string(value)) + (axis < 0 ? "" : " on axis " + std::to_string(axis));
  }

  void ForTensor(const Tensor& tensor) {
    const int rank = tensor.shape.size();
    const uintptr_t base = reinterpret_cast<uintptr_t>(tensor.base);
    const std::vector<uint64_t> strides = ByteStrides(tensor);
    Require(1 <= rank && rank <= 5, "the rank must be 1 to 5", rank);
    Require(ElementBytes(tensor.type), "the type must have whole bytes", int(tensor.type));
    Require(base % 16 == 0, "the base address must be a multiple of 16", base);
    for (int axis = 0; axis < rank; ++axis) {
      const uint64_t size = tensor.shape[axis];
      Require(1 <= size && size <= 1ull << 32, "sizes must be 1 to 2^32", size, axis);
    }
    Require(int(strides.size()) == rank - 1, "there must be a stride for each axis but the first",
            strides.size());
    for (size_t i = 0; i < strides.size(); ++i) {
      Require(strides[i] < 1ull << 40, "strides must be less than 2^40 bytes", strides[i], i + 1);
      Require(strides[i] % 16 == 0, "strides must be multiples of 16 bytes", strides[i], i + 1);
    }
  }

  void ForRow(uint64_t bytes, CUtensorMapSwizzle swizzle) {
    Require(bytes % 16 == 0, "the box's innermost axis must be a multiple of 16 bytes", bytes);
    Require(swizzle <= CU_TENSOR_MAP_SWIZZLE_128B, "the swizzle must be NONE, 32B, 64B or 128B",
            int(swizzle));
    const uint64_t widest = swizzle == CU_TENSOR_MAP_SWIZZLE_32B   ? 32
                            : swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? 64
                                                                   : 128;
    Require(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || bytes <= widest,
            "the box's innermost axis must have no more bytes than the swizzle", bytes);
  }

  const std::string& broken() const { return broken_; }

 private:
  std::string broken_;
};

}  // namespace internal

// The first rule that the map would break, with the value that breaks it. Empty if there is none.
inline std::string BrokenRule(const Tensor& tensor, const Box& box) {
  internal::Rules rules;
  rules.ForTensor(tensor);
  rules.Require(box.shape.size() == tensor.shape.size(), "the box must have the tensor's rank",
                box.shape.size());
  if (!rules.broken().empty()) return rules.broken();
  for (size_t axis = 0; axis < box.shape.size(); ++axis) {
    rules.Require(1 <= box.shape[axis] && box.shape[axis] <= 256, "the box's sizes must be 1 to 256",
                  box.shape[axis], axis);
  }
  rules.ForRow(box.shape[0] * internal::ElementBytes(tensor.type), box.swizzle);
  return rules.broken();
}

inline std::string BrokenRule(const Tensor& tensor, const Im2colBox& box) {
  internal::Rules rules;
  const int rank = tensor.shape.size();
  rules.Require(3 <= rank && rank <= 5, "the rank must be 3 to 5 for im2col", rank);
  rules.ForTensor(tensor);
  for (const int count : {box.lower.size(), box.upper.size(), box.steps.size()}) {
    rules.Require(count == rank - 2, "lower, upper and steps must have an entry for each spatial axis",
                  count);
  }
  if (!rules.broken().empty()) return rules.broken();
  const int limit = 1 << (16 / (rank - 2) - 1);  // The spatial axes share 16 bits.
  for (int axis = 1; axis < rank - 1; ++axis) {
    const int lower = box.lower[axis - 1], upper = box.upper[axis - 1];
    for (const int corner : {lower, upper}) {
      rules.Require(-limit <= corner && corner < limit,
                    "corners must fit in 16, 8 or 5 signed bits, for rank 3, 4 or 5", corner, axis);
    }
    const int64_t extent = int64_t(tensor.shape[axis]) + upper - lower, step = box.steps[axis - 1];
    rules.Require(extent > 0, "the bounding box must not be empty", extent, axis);
    rules.Require(1 <= step && step <= 8, "steps must be 1 to 8", step, axis);
  }
  rules.Require(1 <= box.channels && box.channels <= 256, "the box must have 1 to 256 channels",
                box.channels);
  rules.Require(1 <= box.pixels && box.pixels <= 1024, "the box must have 1 to 1024 pixels", box.pixels);
  rules.ForRow(box.channels * internal::ElementBytes(tensor.type), box.swizzle);
  return rules.broken();
}

}  // namespace jax_cluster
