// Barriers within a block, and the copies without a tensor map that complete on them.
#include "jax_cluster/barrier.cuh"
#include "jax_cluster/bulk_copy.cuh"
#include "jax_cluster/cp_async.cuh"
#include "tests/gpu/harness.cuh"

namespace jax_cluster {
namespace {

constexpr int kThreads = 128, kRounds = 5;

__device__ void InitForBlock(Barrier& barrier, int arrivals) {
  if (threadIdx.x == 0) barrier.Init(arrivals);
  FenceAsyncProxy();
  __syncthreads();
}

enum class Way { kToken, kParity, kArriveAndWait, kTestToken, kTestParity, kNamed };

// In each round every thread reads what a thread of the next warp wrote, and one warp is late.
__global__ void PassAround(Way way, int* out) {
  __shared__ Barrier barrier;
  __shared__ int box[2][kThreads];
  InitForBlock(barrier, kThreads);
  for (int round = 0; round < kRounds; ++round) {
    const int thread = threadIdx.x, parity = round % 2;
    if (thread / 32 == round % 4) Dawdle();
    box[parity][thread] = round * kThreads + thread;
    if (way == Way::kToken) {
      barrier.Wait(barrier.ArriveForToken());
    } else if (way == Way::kParity) {
      barrier.Arrive();
      barrier.Wait(parity);
    } else if (way == Way::kArriveAndWait) {
      barrier.ArriveAndWait();
    } else if (way == Way::kTestToken) {
      for (const Barrier::Token token = barrier.ArriveForToken(); !barrier.Test(token);) __nanosleep(20);
    } else if (way == Way::kTestParity) {
      for (barrier.Arrive(); !barrier.Test(parity);) __nanosleep(20);
    } else {
      SyncNamed(3, kThreads);
    }
    out[round * kThreads + thread] = box[parity][(thread + 32) % kThreads];
  }
}

void TestWaiting(Way way) {
  DeviceArray out(kRounds * kThreads);
  PassAround<<<1, kThreads>>>(way, out);
  out.Expect([](int i) { return i / kThreads * kThreads + (i + 32) % kThreads; });
}

__global__ void WatchPhase(const int* in, int* out) {
  __shared__ Barrier barrier;
  __shared__ __align__(16) int data[8];
  InitForBlock(barrier, 2);
  out[0] = barrier.Test(1);
  barrier.Expect(16);
  const Barrier::Token token = barrier.ArriveForToken();
  out[1] = barrier.Test(token);
  barrier.ArriveAndExpect(16);
  out[2] = barrier.Test(0);
  BulkLoad(data, in, 16, barrier);
  Dawdle();
  out[3] = barrier.Test(token);
  BulkLoad(data + 4, in + 4, 16, barrier);
  barrier.Wait(token);
  out[4] = barrier.Test(0), out[5] = data[0], out[6] = data[7];
}

void TestAPhaseNeedsEveryArrivalAndEveryByte() {
  const DeviceArray in = Counting(8);
  DeviceArray out(7);
  WatchPhase<<<1, 1>>>(in, out);
  out.Expect([](int i) { return std::vector{1, 0, 0, 0, 1, 1, 8}[i]; });
}

// Odd threads use bulk copies and even ones cp.async, with no sync between threads.
__global__ void CopyAlone(const int* in, int* out) {
  __shared__ Barrier storage[kThreads];
  __shared__ __align__(16) int data[kThreads][4];
  ThreadBarrier mine(storage[threadIdx.x]);
  for (int round = 0; round < kRounds; ++round) {
    const int first = 4 * (round * kThreads + threadIdx.x);
    if (threadIdx.x % 2) {
      FenceAsyncProxy();
      BulkLoad(data[threadIdx.x], in + first, 16, mine.Expecting(16));
    } else {
      CpAsync<16>(data[threadIdx.x], in + first);
      CpAsyncCommitTo(mine.Expecting(0));
    }
    mine.Wait();
    for (int i = 0; i < 4; ++i) out[first + i] = data[threadIdx.x][i];
  }
}

void TestThreadBarrier() {
  const DeviceArray in = Counting(4 * kRounds * kThreads);
  DeviceArray out(4 * kRounds * kThreads);
  CopyAlone<<<1, kThreads>>>(in, out);
  out.Expect([](int i) { return i + 1; });
}

constexpr int kRoom = 4096;

// Loads `count` numbers, negates the whole buffer, and stores it in two groups.
__global__ void RoundTrip(bool together, int count, const int* in, int* out) {
  __shared__ Barrier barrier;
  __shared__ __align__(16) int data[kRoom];
  for (int i = threadIdx.x; i < kRoom; i += kThreads) data[i] = 0;
  InitForBlock(barrier, 1);
  if (threadIdx.x == 0) barrier.ArriveAndExpect(4 * count);
  if (together) {
    BulkLoadTogether(data, in, 4 * count, barrier, threadIdx.x, kThreads);
  } else if (threadIdx.x == 0) {
    BulkLoad(data, in, 4 * count, barrier);
  }
  barrier.Wait(0);
  for (int i = threadIdx.x; i < kRoom; i += kThreads) data[i] = -data[i];
  FenceAsyncProxy();
  __syncthreads();
  if (threadIdx.x) return;
  for (const int first : {0, kRoom / 2}) {
    BulkStore(out + first, data + first, 2 * kRoom);
    CommitStores();
  }
  WaitForStoresToRead<1>();
  data[kRoom / 2 - 1] = 7;  // Must not reach the output.
  WaitForStores();
  out[kRoom] = out[kRoom - 1];
}

void TestBulkCopies(bool together) {
  const DeviceArray in = Counting(kRoom);
  for (const int count : {4, 4 * kThreads + 4, 3000, kRoom}) {
    DeviceArray out(kRoom + 1);
    RoundTrip<<<1, kThreads>>>(together, count, in, out);
    out.Expect([&](int i) { return i = std::min(i, kRoom - 1), i < count ? -(i + 1) : 0; });
  }
}

// Thread t copies the first t % (kBytes + 1) bytes of its piece if `checked`, and reads another warp's piece.
template <int kBytes>
__global__ void CopyPieces(bool checked, bool as_arrival, const uint8_t* in, uint8_t* out) {
  __shared__ Barrier barrier;
  __shared__ __align__(16) uint8_t data[kThreads][kBytes];
  const int thread = threadIdx.x, other = (thread + 32) % kThreads;
  for (uint8_t& byte : data[thread]) byte = 0xee;
  InitForBlock(barrier, kThreads);
  if (checked) {
    CpAsyncChecked<kBytes>(data[thread], in + thread * kBytes, thread % (kBytes + 1));
  } else {
    CpAsync<kBytes>(data[thread], in + thread * kBytes);
  }
  if (as_arrival) {
    CpAsyncArrive(barrier);
  } else {
    CpAsyncCommitTo(barrier);
    barrier.Arrive();
  }
  barrier.Wait(0);
  for (int i = 0; i < kBytes; ++i) out[other * kBytes + i] = data[other][i];
}

template <int kBytes>
void TestCpAsync() {
  const DeviceArray in = Counting<uint8_t>(kThreads * kBytes);
  for (const bool checked : {false, true}) {
    for (const bool as_arrival : {false, true}) {
      DeviceArray<uint8_t> out(kThreads * kBytes);
      CopyPieces<kBytes><<<1, kThreads>>>(checked, as_arrival, in, out);
      out.Expect([&](int i) { return checked && i % kBytes >= i / kBytes % (kBytes + 1) ? 0 : i + 1; });
    }
  }
}

}  // namespace
}  // namespace jax_cluster

int main() {
  using namespace jax_cluster;
  RUN(TestWaiting(Way::kToken));
  RUN(TestWaiting(Way::kParity));
  RUN(TestWaiting(Way::kArriveAndWait));
  RUN(TestWaiting(Way::kTestToken));
  RUN(TestWaiting(Way::kTestParity));
  RUN(TestWaiting(Way::kNamed));
  RUN(TestAPhaseNeedsEveryArrivalAndEveryByte());
  RUN(TestThreadBarrier());
  RUN(TestBulkCopies(/*together=*/false));
  RUN(TestBulkCopies(/*together=*/true));
  RUN(TestCpAsync<4>());
  RUN(TestCpAsync<8>());
  RUN(TestCpAsync<16>());
  return failed;
}
