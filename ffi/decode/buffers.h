// The buffers of a decode call. A failed check throws std::invalid_argument.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "common/call.h"
#include "decode/params.h"

namespace jax_cluster::decode {

class Buffer : public CheckedBuffer {
 public:
  using CheckedBuffer::CheckedBuffer;

  const Buffer& Expect(std::initializer_list<ffi::DataType> types,
                       std::initializer_list<int64_t> shape) const {
    ExpectType(types);
    ExpectShape(shape);
    return *this;
  }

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

  template <class T>
  PerSequence<T> Batched() const {
    return {static_cast<const T*>(buffer_.untyped_data()), BatchStride()};
  }
  Floats BatchedFloats() const { return {buffer_.untyped_data(), BatchStride(), dtype()}; }

 private:
  int BatchStride() const {
    const int64_t stride = buffer_.element_count() / size(0);
    if (stride > INT32_MAX) Fail("has 2^31 or more elements for each sequence");
    return size(0) == 1 ? 0 : stride;
  }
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
