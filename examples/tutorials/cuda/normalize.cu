// Divides each row of a float32 matrix by its length. A cluster holds a row in shared memory, so it is read
// once.
#include <jax_cluster/bulk_copy.cuh>
#include <jax_cluster/cluster.cuh>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
namespace jc = jax_cluster;

constexpr int kBlocks = 8, kWarps = 8, kThreads = 32 * kWarps, kMaxPart = 8192;

__global__ void __cluster_dims__(kBlocks) Normalize(const float* x, float* y, int part) {
  __shared__ __align__(16) float values[kMaxPart];
  __shared__ float warp_sums[kWarps], scratch[kThreads];
  __shared__ jc::Barrier loaded;
  const size_t first = size_t{blockIdx.x} * part;

  // One thread starts the copy. The barrier's phase ends when the last byte has landed.
  if (threadIdx.x == 0) {
    loaded.Init(1);
    jc::FenceAsyncProxy();
    loaded.ArriveAndExpect(4 * part);
    jc::BulkLoad(values, x + first, 4 * part, loaded);
  }
  __syncthreads();
  loaded.Wait(0);

  // Sum the squares over the thread, the warp, the block and the cluster.
  float sum = 0;
  for (int i = threadIdx.x; i < part; i += kThreads) sum += values[i] * values[i];
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
  for (const float warp_sum : warp_sums) sum += warp_sum;
  sum = jc::ClusterSum(sum, scratch[threadIdx.x]);

  // The fence shows each thread's writes to the copy engine, which must read them before the block exits.
  const float scale = sum == 0 ? 0 : 1 / sqrtf(sum);
  for (int i = threadIdx.x; i < part; i += kThreads) values[i] *= scale;
  jc::FenceAsyncProxy();
  __syncthreads();
  if (threadIdx.x == 0) {
    jc::BulkStore(y + first, values, 4 * part);
    jc::CommitStores();
    jc::WaitForStoresToRead();
  }
}

using Matrix = ffi::BufferR2<ffi::F32>;

ffi::Error Launch(cudaStream_t stream, Matrix x, ffi::Result<Matrix> y) {
  const int64_t rows = x.dimensions()[0], columns = x.dimensions()[1];
  if (columns % (4 * kBlocks) || columns > kBlocks * kMaxPart || rows > INT32_MAX / kBlocks) {
    return ffi::Error::InvalidArgument("x needs under 2^28 rows, and a multiple of 32 columns up to 65536");
  }
  if (x.element_count() == 0) return ffi::Error::Success();
  Normalize<<<rows * kBlocks, kThreads, 0, stream>>>(x.typed_data(), y->typed_data(), columns / kBlocks);
  const cudaError_t error = cudaGetLastError();
  return error ? ffi::Error::Internal(cudaGetErrorString(error)) : ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    NormalizeHandler, Launch,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Arg<Matrix>().Ret<Matrix>());
