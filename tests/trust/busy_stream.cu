// Keeps a changing number of SMs occupied, from a stream and a host thread of its own.
#include <atomic>
#include <thread>

namespace {

constexpr int kSharedBytes = 200 << 10;  // Leaves no room for one of our blocks on the same SM.

std::atomic<bool> stopping;
std::atomic<long> launches;
std::thread worker;

__global__ void Occupy(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {
  }
}

void KeepBusy() {
  cudaStream_t stream;
  if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)) return;
  cudaFuncSetAttribute(Occupy, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  for (unsigned round = 0; !stopping; ++round) {
    for (unsigned i = 0; i < 8; ++i)
      Occupy<<<1 + (8 * round + i) * 37 % 120, 32, kSharedBytes, stream>>>(50000);
    if (cudaGetLastError() || cudaStreamSynchronize(stream)) break;
    launches += 8;
  }
  cudaStreamDestroy(stream);
}

}  // namespace

extern "C" void Start() {
  stopping = false;
  launches = 0;
  worker = std::thread(KeepBusy);
}

// Returns how many kernels ran.
extern "C" long Stop() {
  stopping = true;
  worker.join();
  return launches;
}
