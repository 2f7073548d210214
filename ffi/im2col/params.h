// One im2col call.
#pragma once

#include <cstdint>

namespace jax_cluster::im2col {

inline constexpr int kMaxAxes = 3;
inline constexpr int kMaxTileBytes = 32 * 1024;

struct Axis {
  int size, positions;  // Of the input and of the output.
  int window, stride, dilation;
  int before, after;  // Padding. Negative crops.
};

// The output is [pixel][tap][word]: a pixel is one position of the window in one image, a tap is one place in
// the window, and the channels are moved as 32-bit words, whatever their type.
struct Params {
  const void* input;
  void* output;
  int axis_count;
  Axis axes[kMaxAxes];  // Innermost first.
  int images, pixels, taps, words;
  int tile_pixels, tile_words;
};

}  // namespace jax_cluster::im2col
