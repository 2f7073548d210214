// Checked access to the buffers and attributes of an FFI call. A failed check throws std::invalid_argument.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jax_cluster {

namespace ffi = xla::ffi;

inline void Require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

template <class T>
T Attribute(const ffi::Dictionary& attributes, const char* name) {
  const auto value = attributes.get<T>(name);
  if (!value.has_value())
    throw std::invalid_argument(std::string("the attribute ") + name + " is missing or of the wrong type");
  return *value;
}

class CheckedBuffer {
 public:
  // Stand for sizes in ExpectShape.
  static constexpr int64_t kAny = -1;
  static constexpr int64_t OneOr(int64_t size) { return -1 - size; }

  CheckedBuffer(std::string_view name, ffi::AnyBuffer buffer) : name_(name), buffer_(buffer) {}

  void ExpectType(std::initializer_list<ffi::DataType> types) const {
    if (std::find(types.begin(), types.end(), type()) == types.end()) Fail("has the wrong dtype");
  }

  // Every size must also be from 1 to INT32_MAX.
  void ExpectShape(const std::vector<int64_t>& shape) const {
    const auto sizes = buffer_.dimensions();
    if (sizes.size() != shape.size()) Fail("must have " + std::to_string(shape.size()) + " axes");
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      const int64_t size = sizes[axis], wanted = shape[axis];
      const bool fits =
          wanted == kAny || size == wanted || (wanted < 0 && (size == 1 || OneOr(size) == wanted));
      if (!fits || size < 1 || size > INT32_MAX) {
        Fail("has the wrong size, " + std::to_string(size) + ", on axis " + std::to_string(axis));
      }
    }
  }

  ffi::DataType type() const { return buffer_.element_type(); }
  int size(int axis) const { return buffer_.dimensions()[axis]; }

  // For buffers that the kernels access 16 bytes at a time.
  template <class T = void>
  T* Aligned() const {
    if (reinterpret_cast<uintptr_t>(buffer_.untyped_data()) % 16) Fail("must be aligned to 16 bytes");
    return static_cast<T*>(buffer_.untyped_data());
  }

 protected:
  [[noreturn]] void Fail(const std::string& problem) const {
    throw std::invalid_argument(std::string(name_) + " " + problem);
  }

  std::string_view name_;
  ffi::AnyBuffer buffer_;
};

// Runs `enqueue`, which throws if a check fails and returns the launch's error message, empty on success.
template <class Enqueue>
ffi::Error RunChecked(const char* operation, Enqueue enqueue) {
  const auto named = [&](const std::string& problem) {
    return "jax_cluster." + (operation + (": " + problem));
  };
  try {
    const std::string error = enqueue();
    return error.empty() ? ffi::Error::Success() : ffi::Error::Internal(named(error));
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(named(error.what()));
  }
}

}  // namespace jax_cluster
