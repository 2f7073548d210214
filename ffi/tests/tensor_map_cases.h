// Tensor maps on both sides of each rule. The host test checks the rule's name, and a GPU test the driver's
// verdict.
#pragma once

#include <string>

#include "jax_cluster/tensor_map_rules.h"

namespace jax_cluster {

// Calls `visit(tensor, box, message)`, where the message is part of the broken rule, or empty for a good map.
template <class Visit>
void ForEachMap(const char* base, Visit visit) {
  const auto kHalf = CU_TENSOR_MAP_DATA_TYPE_FLOAT16, kByte = CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const Tensor matrix = {base, kHalf, {512, 512}};
  const Box tile = {{8, 8}};
  visit(Tensor{base, kByte, {5}}, Box{{16}}, "");
  visit(Tensor{base, kByte, {16, 2, 2, 2, 2}}, Box{{16, 1, 1, 1, 1}}, "");
  visit(Tensor{base, kByte, {16, 2, 2, 2, 2, 2}}, Box{{16, 1, 1, 1, 1, 1}}, "rank must be 1 to 5; got 6");
  visit(Tensor{base + 16, kHalf, {8, 8}}, tile, "");
  visit(Tensor{base + 8, kHalf, {8, 8}}, tile, "base address must be a multiple of 16");
  visit(Tensor{base, kHalf, {8, 0}}, tile, "sizes must be 1 to 2^32; got 0 on axis 1");
  visit(Tensor{base, kHalf, {8, 1ull << 32}}, tile, "");
  visit(Tensor{base, kHalf, {8, (1ull << 32) + 1}}, tile, "sizes must be 1 to 2^32");
  visit(Tensor{base, kHalf, {12, 8}}, tile, "strides must be multiples of 16 bytes; got 24 on axis 1");
  visit(Tensor{base, kHalf, {12, 8}, {32}}, tile, "");
  visit(Tensor{base, kHalf, {8, 1}, {(1ull << 40) - 16}}, tile, "");
  visit(Tensor{base, kHalf, {8, 1}, {1ull << 40}}, tile, "strides must be less than 2^40");
  visit(matrix, Box{{256, 256}}, "");
  visit(matrix, Box{{8, 257}}, "sizes must be 1 to 256; got 257 on axis 1");
  visit(matrix, Box{{8, 0}}, "sizes must be 1 to 256; got 0 on axis 1");
  visit(matrix, Box{{4, 8}}, "innermost axis must be a multiple of 16 bytes; got 8");
  for (const auto& [swizzle, width] :
       {std::pair(CU_TENSOR_MAP_SWIZZLE_32B, 16u), std::pair(CU_TENSOR_MAP_SWIZZLE_64B, 32u),
        std::pair(CU_TENSOR_MAP_SWIZZLE_128B, 64u)}) {
    visit(matrix, Box{{width, 8}, swizzle}, "");
    visit(matrix, Box{{width + 8, 8}, swizzle}, "no more bytes than the swizzle");
  }

  const Tensor images = {base, kByte, {512, 9, 7, 2}};
  visit(matrix, Im2colBox{8, 8, {}, {}, {}}, "rank must be 3 to 5 for im2col; got 2");
  visit(images, Im2colBox{256, 8, {0, 0}, {0, 0}, {8, 1}}, "");
  visit(images, Im2colBox{272, 8, {0, 0}, {0, 0}, {1, 1}}, "1 to 256 channels; got 272");
  visit(images, Im2colBox{24, 8, {0, 0}, {0, 0}, {1, 1}}, "multiple of 16 bytes; got 24");
  visit(images, Im2colBox{16, 1024, {0, 0}, {0, 0}, {1, 1}}, "");
  visit(images, Im2colBox{16, 1025, {0, 0}, {0, 0}, {1, 1}}, "1 to 1024 pixels; got 1025");
  visit(images, Im2colBox{16, 8, {0, 0}, {0, 0}, {1, 9}}, "steps must be 1 to 8; got 9 on axis 2");
  visit(images, Im2colBox{16, 8, {0, 0}, {0, 0}, {0, 1}}, "steps must be 1 to 8; got 0 on axis 1");
  visit(images, Im2colBox{16, 8, {4, 3}, {-4, -3}, {1, 1}}, "");
  visit(images, Im2colBox{16, 8, {4, 3}, {-4, -4}, {1, 1}}, "must not be empty; got 0 on axis 2");
  visit(images, Im2colBox{64, 8, {0, 0}, {0, 0}, {1, 1}, CU_TENSOR_MAP_SWIZZLE_32B},
        "than the swizzle; got 64");
  for (const auto& [axes, limit] : {std::pair(1, 32768), std::pair(2, 128), std::pair(3, 16)}) {
    const Tensor tensor = {base, kByte, std::vector<uint64_t>(axes + 2, 16)};
    const auto box = [count = axes](int lower, int upper) {
      return Im2colBox{16, 8, std::vector(count, lower), std::vector(count, upper), std::vector(count, 1u)};
    };
    visit(tensor, box(-limit, limit - 1), "");
    visit(tensor, box(-limit - 1, 0), "corners must fit");
    visit(tensor, box(0, limit), "corners must fit");
  }
}

}  // namespace jax_cluster
