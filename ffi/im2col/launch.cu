// The im2col kernel and its launch. A block is one thread, which moves one tile: an im2col load gathers one
// tap of a run of pixels, and a tiled store puts it between the other taps. The many blocks that share an SM
// keep the copies overlapped.
#include "im2col/launch.h"

#include "common/try.h"
#include "jax_cluster/tensor_map.h"
#include "jax_cluster/tma.cuh"

namespace jax_cluster::im2col {

struct Maps {
  CUtensorMap input, output;
};

namespace {

__host__ __device__ inline uint32_t Pieces(uint32_t size, uint32_t piece) {
  return (size + piece - 1) / piece;
}

// Removes and returns the lowest digit of a mixed-radix number.
__device__ inline uint32_t TakeDigit(uint32_t& number, uint32_t radix) {
  const uint32_t digit = number % radix;
  number /= radix;
  return digit;
}

template <int kAxes>
__device__ void CopyTile(const Maps& maps, const Params& p) {
  extern __shared__ __align__(128) unsigned char tile[];
  __shared__ Barrier storage;

  // Blocks are numbered in the output's order, so those that run together fill whole stretches of memory.
  uint32_t block = blockIdx.x;
  const int word = TakeDigit(block, Pieces(p.words, p.tile_words)) * p.tile_words;
  const int tap = TakeDigit(block, p.taps), pixel = block * p.tile_pixels;

  int at[kAxes + 2] = {word};
  uint16_t offsets[kAxes];
  uint32_t pixel_digits = pixel, tap_digits = tap;
#pragma unroll
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = p.axes[i];
    at[1 + i] = TakeDigit(pixel_digits, axis.positions) * axis.stride - axis.before;
    offsets[i] = TakeDigit(tap_digits, axis.window) * axis.dilation;
  }
  at[kAxes + 1] = pixel_digits;

  ThreadBarrier loaded(storage);
  TmaLoadIm2col(tile, maps.input, at, offsets, loaded.Expecting(4 * p.tile_pixels * p.tile_words));
  loaded.Wait();
  TmaStore(maps.output, {word, tap, pixel}, tile);
  CommitStores();
  WaitForStoresToRead();
}

std::string MakeMaps(Maps* maps, const Params& p) {
  const uint32_t words = p.tile_words, pixels = p.tile_pixels;
  Tensor input = {p.input, CU_TENSOR_MAP_DATA_TYPE_UINT32, {uint64_t(p.words)}};
  Im2colBox gathered = {words, pixels, {}, {}, {}};
  for (int i = 0; i < p.axis_count; ++i) {
    const Axis& axis = p.axes[i];
    input.shape.push_back(axis.size);
    gathered.lower.push_back(-axis.before);
    gathered.upper.push_back(axis.after - (axis.window - 1) * axis.dilation);
    gathered.steps.push_back(axis.stride);
  }
  input.shape.push_back(p.images);
  const Tensor output = {p.output, input.type, {uint64_t(p.words), uint64_t(p.taps), uint64_t(p.pixels)}};
  const std::string error = MakeTensorMap(&maps->input, input, gathered);
  return error.empty() ? MakeTensorMap(&maps->output, output, Box{{words, 1, pixels}}) : error;
}

}  // namespace

// C linkage gives each kernel a plain name in a profile.
#define JAX_CLUSTER_DEFINE_KERNEL(axes)                                                 \
  extern "C" __global__ void __launch_bounds__(1) jax_cluster_im2col_forward_##axes##d( \
      const __grid_constant__ Maps maps, const __grid_constant__ Params p) {            \
    CopyTile<axes>(maps, p);                                                            \
  }
JAX_CLUSTER_DEFINE_KERNEL(1)
JAX_CLUSTER_DEFINE_KERNEL(2)
JAX_CLUSTER_DEFINE_KERNEL(3)

std::string Launch(const Params& p, cudaStream_t stream) {
  Maps maps;
  if (const std::string error = MakeMaps(&maps, p); !error.empty()) return error;
  const int64_t tiles = int64_t{p.taps} * Pieces(p.words, p.tile_words) * Pieces(p.pixels, p.tile_pixels);
  if (tiles > INT32_MAX) return "there are more tiles than a grid has blocks";
  const auto kernel = p.axis_count == 1   ? jax_cluster_im2col_forward_1d
                      : p.axis_count == 2 ? jax_cluster_im2col_forward_2d
                                          : jax_cluster_im2col_forward_3d;
  const cudaLaunchConfig_t config = {dim3(tiles), dim3(1), size_t{4} * p.tile_pixels * p.tile_words,
                                     stream,      nullptr, 0};
  JAX_CLUSTER_TRY(cudaLaunchKernelEx(&config, kernel, maps, p));
  return "";
}

}  // namespace jax_cluster::im2col
