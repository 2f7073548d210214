// Clusters, the copies between their blocks, and the ring and the tile schedule with and without them.
#include "jax_cluster/cluster.cuh"
#include "jax_cluster/ring.cuh"
#include "jax_cluster/schedule.h"
#include "jax_cluster/tensor_map.h"
#include "jax_cluster/tma.cuh"
#include "tests/gpu/harness.cuh"

namespace jax_cluster {
namespace {

constexpr int kThreads = 64;

template <class... Parameters, class... Arguments>
void Launch(void (*kernel)(Parameters...), dim3 blocks, dim3 cluster, int threads,
            const Arguments&... arguments) {
  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {cluster.x, cluster.y, cluster.z};
  const cudaLaunchConfig_t config = {blocks, dim3(threads), 0, nullptr, &attribute, 1};
  CheckCuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

__global__ void Locate(int* out) {
  out += 14 * (blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z));
  *out++ = ClusterRank(), *out++ = ClusterSize();
  for (const uint3 v : {BlockInCluster(), ClusterShape(), ClusterInGrid(), GridShape()})
    *out++ = v.x, *out++ = v.y, *out++ = v.z;
}

void TestCoordinates(int nx, int ny, int nz) {
  DeviceArray out(14 * 8 * 6 * 10);
  Launch(Locate, dim3(8, 6, 10), dim3(nx, ny, nz), 1, out);
  out.Expect([&](int i) {
    const int x = i / 14 % 8, y = i / 14 / 8 % 6, z = i / 14 / 48,
              rank = x % nx + nx * (y % ny + ny * (z % nz));
    return std::vector{rank, nx * ny * nz, x % nx, y % ny, z % nz, nx,     ny,
                       nz,   x / nx,       y / ny, z / nz, 8 / nx, 6 / ny, 10 / nz}[i % 14];
  });
}

enum class Way { kRead, kWrite, kBarrier, kFences, kBulkCopy };

// Each block hands its threads' numbers to the next block of the cluster. Odd blocks are late.
__global__ void PassOn(Way way, int* out) {
  __shared__ __align__(16) int outbox[kThreads], inbox[kThreads], flags[kThreads];
  __shared__ Barrier barrier;
  const int thread = threadIdx.x, mine = blockIdx.x * kThreads + thread;
  const int next = (ClusterRank() + 1) % ClusterSize(),
            previous = (ClusterRank() + ClusterSize() - 1) % ClusterSize();
  outbox[thread] = inbox[thread] = -2, flags[thread] = 0;
  if (thread == 0) barrier.Init(way == Way::kBulkCopy ? 1 : kThreads);
  FenceAsyncProxy();
  ClusterSync();
  if (blockIdx.x % 2) Dawdle();
  outbox[thread] = mine;
  if (way == Way::kRead) {
    ClusterSync();
    inbox[thread] = *InPeer(&outbox[thread], previous);
  } else if (way == Way::kWrite) {
    *InPeer(&inbox[thread], next) = mine;
    ClusterArrive();
    ClusterWait();
  } else if (way == Way::kBarrier) {
    *InPeer(&inbox[thread], next) = mine;
    barrier.ArriveInPeer(next);
    barrier.WaitForPeers(0);
  } else if (way == Way::kFences) {
    *InPeer(&inbox[thread], next) = mine;
    FenceClusterRelease();
    atomicExch(InPeer(&flags[thread], next), 1);
    while (!atomicAdd(&flags[thread], 0)) __nanosleep(20);
    FenceClusterAcquire();
  } else {
    FenceAsyncProxy();
    __syncthreads();
    if (thread == 0) {
      barrier.ArriveAndExpect(sizeof(inbox));
      BulkCopyToPeer(inbox, outbox, sizeof(inbox), barrier, next);
    }
    barrier.Wait(0);
  }
  out[mine] = inbox[thread];
  ClusterSync();
}

void TestPassingOn(Way way) {
  for (const int size : {2, 3, 8}) {
    DeviceArray out(24 * kThreads);
    Launch(PassOn, 24, size, kThreads, way, out);
    out.Expect([&](int i) { return i / kThreads % size ? i - kThreads : i + (size - 1) * kThreads; });
  }
}

// Each thread sends six numbers to the other block of a pair.
__global__ void Send(float* out) {
  __shared__ __align__(16) float inbox[kThreads][8];
  __shared__ Barrier barrier;
  const int first = 6 * (blockIdx.x * kThreads + threadIdx.x), peer = ClusterRank() ^ 1;
  if (threadIdx.x == 0) {
    barrier.Init(1);
    FenceBarrierInit();
  }
  ClusterArriveRelaxed();
  ClusterWait();
  if (threadIdx.x == 0) barrier.ArriveAndExpect(6 * sizeof(float) * kThreads);
  if (blockIdx.x % 2) Dawdle();
  const uint32_t to = PeerAddress(inbox[threadIdx.x], peer), received = PeerAddress(&barrier, peer);
  const float x = first;
  SendToPeer(to, float4{x, x + 1, x + 2, x + 3}, received);
  SendToPeer(to + 16, float2{x + 4, x + 5}, received);
  barrier.WaitForPeers(0);
  for (int i = 0; i < 6; ++i) out[first + i] = inbox[threadIdx.x][i];
}

void TestSending() {
  constexpr int kPerBlock = 6 * kThreads;
  DeviceArray<float> out(4 * kPerBlock);
  Launch(Send, 4, 2, kThreads, out);
  out.Expect([](int i) { return (i / kPerBlock ^ 1) * kPerBlock + i % kPerBlock; });
}

// The second reduction reuses the scratch, and its result depends on the order.
__global__ void Reduce(int* sums, int* digits) {
  __shared__ int scratch[kThreads];
  const int mine = blockIdx.x * kThreads + threadIdx.x;
  if (blockIdx.x % 2) Dawdle();
  sums[mine] = ClusterSum(mine, scratch[threadIdx.x]);
  digits[mine] =
      ClusterReduce<int>(ClusterRank() + 1, scratch[threadIdx.x], [](int a, int b) { return 10 * a + b; });
}

void TestReductions() {
  for (const int size : {1, 2, 3, 8}) {
    DeviceArray sums(24 * kThreads), digits(24 * kThreads);
    Launch(Reduce, 24, size, kThreads, sums, digits);
    sums.Expect([&](int i) {
      return size * (i - i / kThreads % size * kThreads) + size * (size - 1) / 2 * kThreads;
    });
    digits.Expect([&](int) { return std::stoi(std::string("12345678", size)); });
  }
}

// Block 0 sends to blocks 1 and 3, with a bulk copy if kRank is 0.
template <int kRank>
__global__ void Multicast(const __grid_constant__ CUtensorMap map, const int* in, int* out) {
  __shared__ __align__(128) int data[kThreads];
  __shared__ Barrier barrier;
  data[threadIdx.x] = 0;
  if (threadIdx.x == 0) {
    barrier.Init(1);
    barrier.ArriveAndExpect(ClusterRank() % 2 * sizeof(data));
  }
  FenceAsyncProxy();
  ClusterSync();
  if (threadIdx.x == 0 && ClusterRank() == 0) {
    if constexpr (kRank == 0) {
      BulkLoadMulticast(data, in + kThreads, sizeof(data), barrier, 0b1010);
    } else {
      int at[kRank] = {};
      at[kRank - 1] = kRank == 1 ? kThreads : 1;
      TmaLoadMulticast(data, map, at, barrier, 0b1010);
    }
  }
  barrier.Wait(0);
  ClusterSync();
  out[blockIdx.x * kThreads + threadIdx.x] = data[threadIdx.x];
}

template <int kRank>
void TestMulticast() {
  const DeviceArray in = Counting(2 * kThreads);
  DeviceArray out(4 * kThreads);
  CUtensorMap map = {};
  if (kRank) {
    Tensor tensor = {in, CU_TENSOR_MAP_DATA_TYPE_INT32, std::vector<uint64_t>(kRank, 1)};
    Box box = {std::vector<uint32_t>(kRank, 1)};
    tensor.shape[0] = box.shape[0] = kThreads, tensor.shape.back() *= 2;
    CHECK(MakeTensorMap(&map, tensor, box).empty());
  }
  Launch(Multicast<kRank>, 4, 4, kThreads, map, in, out);
  out.Expect([](int i) { return i / kThreads % 2 ? kThreads + i % kThreads + 1 : 0; });
}

// A persistent kernel, in which every block of a cluster adds the cluster's tiles to `out`. One consumer warp
// is slow, so that a producer that did not wait for it would overwrite its slot.
template <bool kMulticast>
__global__ void Stream(TileSchedule schedule, int slots, const int* in, int* out) {
  __shared__ RingBarriers<4> barriers;
  __shared__ __align__(16) int tiles[4][kThreads];
  const int thread = threadIdx.x, worker = ClusterInGrid().x, part = kThreads / ClusterSize();
  if (thread < slots) barriers.Init(thread, kThreads / 32 * ClusterSize());
  ClusterSync();
  Ring<4, kMulticast> ring(barriers, slots);
  const auto start = [&](int turn) {
    const TilePosition tile = schedule.Tile(worker, turn);
    return (tile.row * schedule.columns + tile.column) * kThreads;
  };
  if (thread == kThreads) {
    for (int turn = 0; turn < schedule.TilesOf(worker); ++turn, ring.Advance()) {
      Barrier& full = ring.Acquire(sizeof(tiles[0]));
      const int first = ClusterRank() * part;
      if (kMulticast) {
        BulkLoadMulticast(&tiles[ring.slot()][first], in + start(turn) + first, 4 * part, full,
                          (1 << ClusterSize()) - 1);
      } else {
        BulkLoad(tiles[ring.slot()], in + start(turn), sizeof(tiles[0]), full);
      }
    }
    if (kMulticast) ring.Drain();
  } else if (thread < kThreads) {
    for (int turn = 0; turn < schedule.TilesOf(worker); ++turn) {
      ring.Wait();
      if (thread >= 32 && ClusterRank() == ClusterSize() - 1) Dawdle(5);
      atomicAdd(out + start(turn) + thread, tiles[ring.slot()][thread]);
      ring.Release();
    }
  }
}

template <bool kMulticast>
void TestRing(int cluster) {
  const DeviceArray in = Counting(9 * 7 * kThreads);
  for (const int slots : {1, 3, 4}) {
    for (const int workers : {5, 70}) {
      DeviceArray out(std::vector(9 * 7 * kThreads, 0));
      Launch(Stream<kMulticast>, workers * cluster, cluster, kThreads + 32, TileSchedule{9, 7, 3, workers},
             slots, in, out);
      out.Expect([&](int i) { return cluster * (i + 1); });
    }
  }
}

}  // namespace
}  // namespace jax_cluster

int main() {
  using namespace jax_cluster;
  RUN(TestCoordinates(2, 3, 1));
  RUN(TestCoordinates(4, 1, 2));
  RUN(TestPassingOn(Way::kRead));
  RUN(TestPassingOn(Way::kWrite));
  RUN(TestPassingOn(Way::kBarrier));
  RUN(TestPassingOn(Way::kFences));
  RUN(TestPassingOn(Way::kBulkCopy));
  RUN(TestSending());
  RUN(TestReductions());
  RUN(TestMulticast<0>());
  RUN(TestMulticast<1>());
  RUN(TestMulticast<2>());
  RUN(TestMulticast<3>());
  RUN(TestMulticast<4>());
  RUN(TestMulticast<5>());
  RUN(TestRing<false>(1));
  RUN(TestRing<true>(2));
  RUN(TestRing<true>(4));
  return failed;
}
