// The kernels' entry points, and their launch.
#include "decode/launch.h"

#include "common/try.h"
#include "decode/append.cuh"
#include "decode/kernel.cuh"
#include "decode/write.cuh"
#include "jax_cluster/tensor_map.h"

// X(name, Format, head dimension, rows of a warp). For a quick build, define it as a single such entry.
#ifndef JAX_CLUSTER_DECODE_VARIANTS
// clang-format off
#define JAX_CLUSTER_DECODE_SHAPES(X, name, Format)                            \
  X(name, Format, 64, 8)  X(name, Format, 96, 8)  X(name, Format, 128, 8)  X(name, Format, 256, 8) \
  X(name, Format, 64, 16) X(name, Format, 96, 16) X(name, Format, 128, 16)
#define JAX_CLUSTER_DECODE_VARIANTS(X)              \
  JAX_CLUSTER_DECODE_SHAPES(X, bfloat16, Bfloat16)  \
  JAX_CLUSTER_DECODE_SHAPES(X, float16, Float16)    \
  JAX_CLUSTER_DECODE_SHAPES(X, float8, Float8)      \
  JAX_CLUSTER_DECODE_SHAPES(X, int8, Int8)
// clang-format on
#endif

namespace jax_cluster::decode {

// C linkage gives each kernel a plain name in a profile.
#define JAX_CLUSTER_DEFINE_KERNEL(name, Format, dim, rows)                                     \
  extern "C" __global__ void __maxnreg__(kAttendRegisters)                                     \
      jax_cluster_decode_attend_##name##_h##dim##_r##rows(const __grid_constant__ Pools pools, \
                                                          const __grid_constant__ Params p) {  \
    Attend<Format, dim, rows / 8>(pools, p);                                                   \
  }
JAX_CLUSTER_DECODE_VARIANTS(JAX_CLUSTER_DEFINE_KERNEL)

// Has gridDim.y blocks for each of the attention kernel's, and plans while that runs. Idle blocks wait too,
// so that this kernel never ends first.
extern "C" __global__ void __maxnreg__(kMergeRegisters)
    jax_cluster_decode_merge(const __grid_constant__ Params p) {
  __shared__ Placement placement;
  FindShare<kMergeThreads>(p, placement);
  __syncthreads();
  MergeSlice(p, placement);
}

// The last warp prefetches.
extern "C" __global__ void __launch_bounds__(kAppendThreads + 32)
    jax_cluster_decode_append(const __grid_constant__ Pools pools, const __grid_constant__ Params p,
                              const __grid_constant__ AppendParams append) {
  LaunchDependents();
  if (threadIdx.x < kAppendThreads) {
    Append(p, append);
  } else if (int(blockIdx.x) < p.tiling.blocks) {
    FirstTiles tiles;
    tiles.Find(p, blockIdx.x);
    tiles.Prefetch(p, pools);
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWriteWarps)
    jax_cluster_decode_write(const __grid_constant__ Params p, const __grid_constant__ AppendParams append) {
  Write(p, append);
}

namespace {

using AttendKernel = void (*)(Pools, Params);

AttendKernel FindKernel(const Params& p) {
#define JAX_CLUSTER_MATCH_KERNEL(name, Format, dim, rows)                                           \
  if (p.shape.cache == Dtype::k##Format && p.shape.head_dim == dim && p.tiling.warp_rows == rows) { \
    return jax_cluster_decode_attend_##name##_h##dim##_r##rows;                                     \
  }
  JAX_CLUSTER_DECODE_VARIANTS(JAX_CLUSTER_MATCH_KERNEL)
  return nullptr;
}

// Describes a pool as [page][head][panel][token][panel bytes], whatever its order in memory.
std::string EncodePool(CUtensorMap* map, const void* pool, const Params& p) {
  const Shape& s = p.shape;
  const uint32_t head_bytes = s.head_dim * BytesOf(s.cache), panel = PanelBytes(head_bytes);
  const uint64_t tokens = s.page_size, heads = s.kv_heads, pages = uint64_t(s.layers) * s.pages;
  const std::vector<uint64_t> shape = {panel, tokens, head_bytes / panel, heads, pages};
  const std::vector<uint64_t> strides = {s.heads_first ? head_bytes : heads * head_bytes, panel,
                                         s.heads_first ? tokens * head_bytes : head_bytes,
                                         tokens * heads * head_bytes};
  const std::vector<uint32_t> box = {panel, 1u << p.tiling.copy_shift, head_bytes / panel,
                                     uint32_t(p.tiling.heads), 1};
  const CUtensorMapSwizzle swizzle = panel == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : panel == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                   : CU_TENSOR_MAP_SWIZZLE_32B;
  // Narrower panels would fetch each line from memory in several pieces, at three quarters of the speed.
  const auto promotion = panel < 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_NONE;
  return MakeTensorMap(map, {pool, CU_TENSOR_MAP_DATA_TYPE_UINT8, shape, strides},
                       Box{box, swizzle, promotion});
}

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  bool early = false;  // May start before the previous kernel ends.
  unsigned cluster = 0;
};

template <class... Args>
cudaError_t Enqueue(void (*kernel)(Args...), const Grid& grid, cudaStream_t stream, const Args&... args) {
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {grid.blocks, dim3(grid.threads), size_t(grid.shared_bytes),
                               stream,      attributes,         0};
  if (grid.early) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {grid.cluster, 1, 1};
  }
  return cudaLaunchKernelEx(&config, kernel, args...);
}

// Kernels share an SM only if they agree on its division into L1 and shared memory.
template <class Kernel>
cudaError_t PreferSharedMemory(Kernel kernel) {
  return cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                              cudaSharedmemCarveoutMaxShared);
}

}  // namespace

std::string Launch(const Params& p, const AppendParams* append, cudaStream_t stream) {
  const Tiling& tiling = p.tiling;
  const AttendKernel attend = FindKernel(p);
  if (!attend) return "this build has no kernel for the cache's dtype and head dimension";
  int device, shared_limit;
  JAX_CLUSTER_TRY(cudaGetDevice(&device));
  JAX_CLUSTER_TRY(cudaDeviceGetAttribute(&shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  if (SharedBytes(p) > shared_limit) return "the tiling needs more shared memory than the device has";
  // Attributes belong to a device, so every call sets them; and always alike, so threads cannot disagree.
  JAX_CLUSTER_TRY(cudaFuncSetAttribute(attend, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit));
  JAX_CLUSTER_TRY(PreferSharedMemory(attend));
  Pools pools;
  for (const int i : {0, 1}) {
    const std::string error = EncodePool(&pools.maps[i], i ? p.v : p.k, p);
    if (!error.empty()) return "the cache cannot be described to TMA: " + error;
  }

  if (append) {
    // With a block on every SM, the attention kernel's blocks are placed as they would be without this one.
    int sms;
    JAX_CLUSTER_TRY(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device));
    const dim3 blocks(Max(p.shape.batch * p.shape.new_tokens * append->token_blocks, sms));
    JAX_CLUSTER_TRY(PreferSharedMemory(jax_cluster_decode_append));
    JAX_CLUSTER_TRY(
        Enqueue(jax_cluster_decode_append, {blocks, kAppendThreads + 32}, stream, pools, p, *append));
  }
  const Grid grid = {dim3(tiling.blocks), kAttendThreads, SharedBytes(p), p.after_append,
                     tiling.clustered ? unsigned(tiling.splits) : 0};
  JAX_CLUSTER_TRY(Enqueue(attend, grid, stream, pools, p));
  if (PartialCount(tiling)) {
    // One block fits beside each of the attention kernel's. The others start as SMs free up.
    const dim3 blocks(tiling.blocks, Clamp(PartialFloats(p) / (4 * kMergeThreads), 1, 4));
    JAX_CLUSTER_TRY(PreferSharedMemory(jax_cluster_decode_merge));
    JAX_CLUSTER_TRY(Enqueue(jax_cluster_decode_merge, {blocks, kMergeThreads, 0, true}, stream, p));
  }
  return "";
}

std::string LaunchWrite(const Params& p, const AppendParams& append, cudaStream_t stream) {
  const dim3 blocks((p.shape.batch * p.shape.new_tokens + kWriteWarps - 1) / kWriteWarps, 2);
  JAX_CLUSTER_TRY(Enqueue(jax_cluster_decode_write, {blocks, 32 * kWriteWarps}, stream, p, append));
  return "";
}

}  // namespace jax_cluster::decode
