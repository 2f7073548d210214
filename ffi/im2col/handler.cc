// Turns an FFI call into Params. Nothing is launched unless every buffer and attribute is as expected.
//
// The operand is [B, *space, C] and the result [B, *positions, *window, C]. The attributes `strides`,
// `dilation`, `before` and `after` (the padding) are int32 arrays with an entry for each spatial axis.
// `tile_pixels` and `tile_bytes` (of a pixel's channels) say what a block copies.
#include "im2col/handler.h"

#include "common/call.h"
#include "im2col/launch.h"

namespace jax_cluster::im2col {
namespace {

int Product(int64_t a, int64_t b, const char* problem) {
  Require(a * b <= INT32_MAX, problem);
  return a * b;
}

void CheckAxis(const Axis& axis, int axis_count) {
  Require(axis.stride >= 1 && axis.dilation >= 1, "strides and dilation must be positive");
  const int64_t reach = int64_t{axis.window - 1} * axis.dilation, limit = 1 << 16 / axis_count;
  Require(reach < limit, "the window reaches further than TMA's offsets");
  Require(std::abs(int64_t{axis.before}) < 2 * limit && std::abs(int64_t{axis.after}) < 2 * limit,
          "the padding is wider than TMA's corners");
  const int64_t starts = int64_t{axis.size} + axis.before + axis.after - reach;
  Require(starts <= INT32_MAX - limit, "a padded axis is longer than TMA's coordinates");
  Require(starts > 0 && axis.positions == (starts - 1) / axis.stride + 1,
          "the result has the wrong number of positions");
}

Params ReadCall(ffi::AnyBuffer operand, ffi::AnyBuffer result, const ffi::Dictionary& attributes) {
  Params p = {};
  const int count = p.axis_count = int(operand.dimensions().size()) - 2;
  Require(1 <= count && count <= kMaxAxes, "the input must have 1 to 3 spatial axes");
  const CheckedBuffer input("the input", operand), output("the result", result);
  input.ExpectShape(std::vector(count + 2, CheckedBuffer::kAny));
  std::vector<int64_t> shape(2 * count + 2, CheckedBuffer::kAny);
  shape.front() = input.size(0), shape.back() = input.size(count + 1);
  output.ExpectShape(shape);
  input.ExpectType({ffi::PRED, ffi::S8, ffi::U8, ffi::F8E4M3FN, ffi::F8E5M2, ffi::S16, ffi::U16, ffi::F16,
                    ffi::BF16, ffi::S32, ffi::U32, ffi::F32});
  output.ExpectType({input.type()});
  p.input = input.Aligned(), p.output = output.Aligned();

  p.images = p.pixels = input.size(0), p.taps = 1;
  for (int i = 0; i < count; ++i) {
    const auto entry = [&](const char* name) {
      const auto entries = Attribute<ffi::Span<const int32_t>>(attributes, name);
      Require(int(entries.size()) == count, "each array attribute needs an entry for each spatial axis");
      return entries[i];
    };
    const Axis axis = {input.size(1 + i), output.size(1 + i), output.size(1 + count + i),
                       entry("strides"),  entry("dilation"),  entry("before"),
                       entry("after")};
    CheckAxis(axis, count);
    p.axes[count - 1 - i] = axis;
    p.pixels = Product(p.pixels, axis.positions, "there must be fewer than 2^31 patches");
    p.taps *= axis.window;
  }

  const int bytes =
      Product(shape.back(), ffi::ByteWidth(input.type()), "a pixel must have fewer than 2^31 bytes");
  const int tile_bytes = Attribute<int32_t>(attributes, "tile_bytes");
  Require(bytes % 16 == 0 && tile_bytes % 16 == 0, "a pixel and tile_bytes must be multiples of 16 bytes");
  p.words = bytes / 4, p.tile_words = tile_bytes / 4;
  p.tile_pixels = Attribute<int32_t>(attributes, "tile_pixels");
  Require(tile_bytes > 0 && p.tile_pixels > 0 && p.tile_pixels <= kMaxTileBytes / tile_bytes,
          "a tile must not be empty or over 32 KiB");
  return p;
}

ffi::Error Handle(cudaStream_t stream, ffi::AnyBuffer operand, ffi::Result<ffi::AnyBuffer> result,
                  ffi::Dictionary attributes) {
  return RunChecked("im2col", [&] { return Launch(ReadCall(operand, *result, attributes), stream); });
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .Arg<ffi::AnyBuffer>()
      .Ret<ffi::AnyBuffer>()
      .Attrs();
}

}  // namespace
}  // namespace jax_cluster::im2col

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxClusterIm2col, jax_cluster::im2col::Handle, jax_cluster::im2col::Binding(),
                              {xla::ffi::Traits::kCmdBufferCompatible});
