// What the GPU tests of the public headers share. Each program runs its tests in turn, and exits at a
// failure.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <numeric>
#include <vector>

#include "tests/check.h"

namespace jax_cluster {

inline bool failed = false;

inline void CheckCuda(cudaError_t error) {
  if (error) std::printf("%s\n", cudaGetErrorString(error));
  CHECK(error == cudaSuccess);
}

template <class T = int>
class DeviceArray {
 public:
  explicit DeviceArray(const std::vector<T>& values) : size_(values.size()) {
    CheckCuda(cudaMalloc(&data_, size_ * sizeof(T)));
    CheckCuda(cudaMemcpy(data_, values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice));
  }
  explicit DeviceArray(size_t size) : DeviceArray(std::vector<T>(size, T(-1))) {}
  DeviceArray(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  operator T*() const { return data_; }

  // Waits for the kernels, and checks that element i is `expected(i)`.
  template <class Expected>
  void Expect(Expected expected) const {
    CheckCuda(cudaGetLastError());
    std::vector<T> values(size_);
    CheckCuda(cudaMemcpy(values.data(), data_, size_ * sizeof(T), cudaMemcpyDeviceToHost));
    for (int i = 0; i < int(size_); ++i) {
      if (values[i] == T(expected(i))) continue;
      std::printf("element %d is %g, not %g\n", i, double(values[i]), double(expected(i)));
      failed = true;
      return;
    }
  }

 private:
  T* data_;
  size_t size_;
};

// Element i is i + 1, so that none looks like zero fill.
template <class T = int>
DeviceArray<T> Counting(size_t size) {
  std::vector<T> values(size);
  std::iota(values.begin(), values.end(), 1);
  return DeviceArray<T>(values);
}

// Holds a writer back for long enough that a reader that did not wait would see stale data.
__device__ inline void Dawdle(int microseconds = 20) {
  for (const long long end = clock64() + 2000ll * microseconds; clock64() < end;) __nanosleep(200);
}

}  // namespace jax_cluster

#define RUN(test) (std::printf("%s\n", #test), std::fflush(stdout), test)
