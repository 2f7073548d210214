// How each type of cache feeds the tensor cores.
//
// The cache is always the wide operand of a 16 x 8 x 16 product, and query rows are its 8 columns:
//
//   logits[token, row] += K[token, 16 dims] Q[16 dims, row]
//   out[16 dims, row]  += V'[16 dims, token] P[token, row]
//
// A format turns one read of the ring (16 tokens by 32 bytes) into kSteps such operands. It may permute each
// 16 dims, and says how, for lane 4g + t, in QueryDim and OutDim.
#pragma once

#include "decode/numbers.cuh"
#include "jax_cluster/mma.cuh"

namespace jax_cluster::decode {

struct Bfloat16Products {
  static constexpr Dtype kOperands = Dtype::kBfloat16;
  static constexpr float kWeightScale = 1.f;
  static __device__ void Mma(float (&c)[4], uint4 a, uint2 b) { MmaBfloat16(c, a, b); }
  static __device__ uint32_t Pack(float low, float high) { return PackBfloat16(low, high); }
};

struct Float16Products {
  static constexpr Dtype kOperands = Dtype::kFloat16;
  // Weights are at most 1. Moved to the top of float16's range, a long tail of small ones does not vanish.
  static constexpr float kWeightScale = 32768.f;
  static __device__ void Mma(float (&c)[4], uint4 a, uint2 b) { MmaFloat16(c, a, b); }
  static __device__ uint32_t Pack(float low, float high) { return PackFloat16(low, high); }
};

template <class Products>
struct TwoByteFormat : Products {
  static constexpr int kBytes = 2, kSteps = 1;
  static __device__ uint4 Keys(uint4 read, int) { return read; }
  static __device__ uint4 Values(uint4 read, int) { return {read.x, read.z, read.y, read.w}; }
  static __device__ int QueryDim(int t, int half) { return 2 * t + 8 * half; }
  static __device__ int OutDim(int g, int half) { return g + 8 * half; }
};

// Widens to float16 in registers, which is exact, so neither the query nor the weights are rounded to 8 bits.
template <class Bytes>
struct OneByteFormat : Float16Products {
  static constexpr int kBytes = 1, kSteps = 2;
  static __device__ uint4 Keys(uint4 read, int step) {
    const uint2 upper = Bytes::Widen(step ? read.z : read.x), lower = Bytes::Widen(step ? read.w : read.y);
    return {upper.x, lower.x, upper.y, lower.y};
  }
  // ldmatrix transposes pairs of bytes, so a register holds 2 tokens by 2 dims.
  static __device__ uint4 Values(uint4 read, int step) {
    const uint2 left = Bytes::WidenTransposed(step ? read.z : read.x);
    const uint2 right = Bytes::WidenTransposed(step ? read.w : read.y);
    return {left.x, left.y, right.x, right.y};
  }
  static __device__ int QueryDim(int t, int half) { return 4 * t + 2 * half; }
  static __device__ int OutDim(int g, int half) { return 2 * g + half; }
};

// Widen gives the pairs of bytes (0, 1) and (2, 3); WidenTransposed gives (0, 2) and (1, 3).
struct Float8Bytes {
  static __device__ uint2 Widen(uint32_t bytes) {
    uint2 pairs;
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(bytes));
    return pairs;
  }
  static __device__ uint2 WidenTransposed(uint32_t bytes) { return Widen(__byte_perm(bytes, 0, 0x3120)); }
};

struct Int8Bytes {
  // As a float16, the byte 0x64 above the byte x + 128 is 1152 + x.
  static __device__ uint32_t Pair(uint32_t bytes, uint32_t selector) {
    uint32_t pair = __byte_perm(bytes ^ 0x80808080, 0x64, selector);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480));
    return pair;
  }
  static __device__ uint2 Widen(uint32_t bytes) { return {Pair(bytes, 0x4140), Pair(bytes, 0x4342)}; }
  static __device__ uint2 WidenTransposed(uint32_t bytes) {
    return {Pair(bytes, 0x4240), Pair(bytes, 0x4341)};
  }
};

using Bfloat16 = TwoByteFormat<Bfloat16Products>;
using Float16 = TwoByteFormat<Float16Products>;
using Float8 = OneByteFormat<Float8Bytes>;
using Int8 = OneByteFormat<Int8Bytes>;

}  // namespace jax_cluster::decode
