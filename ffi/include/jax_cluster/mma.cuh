// Warp-wide tensor-core products, and the loads that feed them. All 32 lanes must call.
//
// Lane 4g + t holds, of an 8 x 8 matrix of 16-bit numbers, row g, columns 2t and 2t + 1, in one register.
#pragma once

#include <cstdint>

namespace jax_cluster {

// c[16 x 8] += a[16 x 16] b[16 x 8]. The quarters of `a` are x: top left, y: bottom left, z: top right and
// w: bottom right. `b` is held transposed, x: rows 0 to 7, y: rows 8 to 15. Lane 4g + t holds columns 2t and
// 2t + 1 of c, in row g (c[0], c[1]) and row g + 8 (c[2], c[3]).
__device__ inline void MmaBfloat16(float (&c)[4], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

__device__ inline void MmaFloat16(float (&c)[4], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Four 8 x 8 matrices from shared memory. Lane 8m + r gives the address of row r of matrix m.
__device__ inline uint4 LoadMatrices(uint32_t row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

// The same, with each matrix transposed.
__device__ inline uint4 LoadMatricesTransposed(uint32_t row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

__device__ inline uint32_t TransposeMatrix(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

}  // namespace jax_cluster
