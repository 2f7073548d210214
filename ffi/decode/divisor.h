// Division by a number that the host knows. The kernels divide often before their first load, and a GPU
// takes some 25 dependent instructions for a plain division.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAX_CLUSTER_HOST_DEVICE __host__ __device__
#else
#define JAX_CLUSTER_HOST_DEVICE
#endif

namespace jax_cluster::decode {

// An int that divides numbers in [0, 2^31) by one multiplication (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value), multiplier_(0), shift_(0) {
    while (int64_t{1} << shift_ < value) ++shift_;
    if (value > 0) multiplier_ = (uint64_t{1} << (31 + shift_)) / value + 1;
  }
  Divisor& operator=(int value) { return *this = Divisor(value); }

  JAX_CLUSTER_HOST_DEVICE operator int() const { return value_; }

  template <class Integer>
  friend JAX_CLUSTER_HOST_DEVICE int operator/(Integer n, const Divisor& d) {
    static_assert(sizeof(Integer) == 4);
    return uint32_t(uint64_t{2 * uint32_t(n)} * d.multiplier_ >> 32) >> d.shift_;
  }
  template <class Integer>
  friend JAX_CLUSTER_HOST_DEVICE int operator%(Integer n, const Divisor& d) {
    return n - n / d * d.value_;
  }

 private:
  int value_;
  uint32_t multiplier_, shift_;
};

}  // namespace jax_cluster::decode
