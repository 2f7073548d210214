// Checked access to the buffers of an FFI call. A failed check throws std::invalid_argument.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "decode/params.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cluster::decode {

namespace ffi = xla::ffi;

inline void Require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

class Buffer {
 public:
  // Stand for sizes in Expect.
  static constexpr int64_t kAny = -1;
  static constexpr int64_t OneOr(int64_t size) { return -1 - size; }

  Buffer(std::string_view name, ffi::AnyBuffer buffer) : name_(name), buffer_(buffer) {}

  const Buffer& Expect(std::initializer_list<ffi::DataType> types,
                       std::initializer_list<int64_t> shape) const {
    if (std::find(types.begin(), types.end(), type()) == types.end()) Fail("has the wrong dtype");
    const auto sizes = buffer_.dimensions();
    if (sizes.size() != shape.size()) Fail("must have " + std::to_string(shape.size()) + " axes");
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      const int64_t size = sizes[axis], wanted = shape.begin()[axis];
      const bool fits =
          wanted == kAny || size == wanted || (wanted < 0 && (size == 1 || OneOr(size) == wanted));
      if (!fits || size < 1 || size > INT32_MAX) {
        Fail("has the wrong size, " + std::to_string(size) + ", on axis " + std::to_string(axis));
      }
    }
    return *this;
  }

  ffi::DataType type() const { return buffer_.element_type(); }
  int size(int axis) const { return buffer_.dimensions()[axis]; }

  Dtype dtype() const {
    switch (type()) {
      case ffi::BF16:
        return Dtype::kBfloat16;
      case ffi::F16:
        return Dtype::kFloat16;
      case ffi::F8E4M3FN:
        return Dtype::kFloat8;
      case ffi::S8:
        return Dtype::kInt8;
      case ffi::F32:
        return Dtype::kFloat32;
      default:
        Fail("has the wrong dtype");
    }
  }

  // For buffers that the kernels access 16 bytes at a time.
  template <class T = void>
  T* Aligned() const {
    if (reinterpret_cast<uintptr_t>(buffer_.untyped_data()) % 16) Fail("must be aligned to 16 bytes");
    return static_cast<T*>(buffer_.untyped_data());
  }

  template <class T>
  PerSequence<T> Batched() const {
    return {static_cast<const T*>(buffer_.untyped_data()), BatchStride()};
  }
  Floats BatchedFloats() const { return {buffer_.untyped_data(), BatchStride(), dtype()}; }

 private:
  int64_t BatchStride() const { return size(0) == 1 ? 0 : buffer_.element_count() / size(0); }
  [[noreturn]] void Fail(const std::string& problem) const {
    throw std::invalid_argument(std::string(name_) + " " + problem);
  }

  std::string_view name_;
  ffi::AnyBuffer buffer_;
};

// The call's operands, by the space-separated names that come with them.
class Operands {
 public:
  Operands(std::string_view names, ffi::RemainingArgs buffers) {
    for (size_t i = 0; i < buffers.size(); ++i) {
      const std::string_view name = names.substr(0, names.find(' '));
      names.remove_prefix(std::min(name.size() + 1, names.size()));
      const auto buffer = buffers.get<ffi::AnyBuffer>(i);
      Require(!name.empty() && buffer.has_value() && left_.emplace(name, *buffer).second,
              "every operand must be a buffer with a name of its own");
    }
    Require(names.empty(), "there are more names than operands");
  }

  std::optional<Buffer> TakeIfPresent(std::string_view name) {
    const auto entry = left_.extract(name);
    return entry ? std::optional(Buffer(name, entry.mapped())) : std::nullopt;
  }

  Buffer Take(std::string_view name) {
    if (const auto buffer = TakeIfPresent(name)) return *buffer;
    throw std::invalid_argument("the operand " + std::string(name) + " is missing");
  }

  void RequireAllTaken() const {
    if (!left_.empty())
      throw std::invalid_argument("unexpected operand " + std::string(left_.begin()->first));
  }

 private:
  std::map<std::string_view, ffi::AnyBuffer> left_;
};

}  // namespace jax_cluster::decode
