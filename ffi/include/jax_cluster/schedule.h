// Which tiles a worker of a persistent kernel takes, and in what order. For the host and the device.
#pragma once

#ifdef __CUDACC__
#define JAX_CLUSTER_ANYWHERE __host__ __device__
#else
#define JAX_CLUSTER_ANYWHERE
#endif

namespace jax_cluster {

struct TilePosition {
  int row, column;
};

// Deals a grid of fewer than 2^31 tiles in turn to `workers` blocks or clusters. The order snakes down and up
// bands of `band` columns, so that tiles that run at the same time share most of their operands in L2.
struct TileSchedule {
  int rows, columns, band, workers;

  JAX_CLUSTER_ANYWHERE constexpr int TilesOf(int worker) const {
    return worker < rows * columns ? (rows * columns - worker - 1) / workers + 1 : 0;
  }

  // The worker's tile number `turn`, from 0 to TilesOf(worker) - 1.
  JAX_CLUSTER_ANYWHERE constexpr TilePosition Tile(int worker, int turn) const {
    const int index = worker + turn * workers, which = index / rows / band, first_column = which * band;
    const int width = band < columns - first_column ? band : columns - first_column;
    const int in_band = index - first_column * rows, row = in_band / width;
    return {which % 2 ? rows - 1 - row : row, first_column + in_band % width};
  }
};

}  // namespace jax_cluster

#undef JAX_CLUSTER_ANYWHERE
