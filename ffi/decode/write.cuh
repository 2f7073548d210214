// KVCache.append: writes keys and values at given slots. It is made for many tokens, as in a prompt.
#pragma once

#include "decode/append.cuh"

namespace jax_cluster::decode {

inline constexpr int kWriteWarps = 8;

// A warp takes all heads of one token's key, or with blockIdx.y = 1 of its value.
__device__ inline void Write(const Params& p, const AppendParams& a) {
  constexpr int kInFlight = 4, kWarpElements = 4 * 32;
  const Shape& shape = p.shape;
  const int batch_token = blockIdx.x * kWriteWarps + threadIdx.x / 32,
            sequence = batch_token / shape.new_tokens;
  if (sequence >= shape.batch) return;
  const int slot = a.slots[sequence][batch_token % shape.new_tokens], layer = LayerOf(p, sequence);
  if (slot < 0 || slot >= shape.page_size * shape.table_width) return;
  const int page = PoolPage(p, layer, TableEntry(p, sequence, slot));
  if (page < 0) return;

  const int elements = shape.kv_heads * shape.head_dim;
  const uint16_t* source = (blockIdx.y ? a.value : a.key) + int64_t{batch_token} * elements;
  void* pool = blockIdx.y ? p.v : p.k;
  const CacheScale& scales = blockIdx.y ? p.v_scale : p.k_scale;
  const bool is_copy = !scales.values.data && shape.cache == shape.query;
  const int64_t first_head = PoolOffset(shape, page, slot, 0),
                head_stride = PoolOffset(shape, page, slot, 1) - first_head;
#pragma unroll 1
  for (int first = threadIdx.x % 32 * 4; first < elements; first += kInFlight * kWarpElements) {
    ushort4 bits[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      bits[i] = *reinterpret_cast<const ushort4*>(source + min(first + i * kWarpElements, elements - 4));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int element = first + i * kWarpElements, head = element / shape.head_dim;
      if (element >= elements) return;
      const int64_t index = first_head + head * head_stride + element % shape.head_dim;
      if (is_copy) {
        static_cast<ushort4*>(pool)[index >> 2] = bits[i];
      } else {
        float x[4];
        Widen(bits[i], shape.query, x);
        StoreInPool(p, pool, index, x, scales.values.data, scales.At(sequence, layer, head));
      }
    }
  }
}

}  // namespace jax_cluster::decode
