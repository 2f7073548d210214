// Checks the parts of the public headers that run on the host: the tensor map rules and the tile schedule.
#include <algorithm>
#include <set>

#include "jax_cluster/schedule.h"
#include "tests/check.h"
#include "tests/tensor_map_cases.h"

namespace jax_cluster {
namespace {

void TestRulesAreNamed() {
  alignas(16) static const char memory[32] = {};
  const auto expect = [](const Tensor& tensor, const auto& box, const std::string& message) {
    const std::string rule = BrokenRule(tensor, box);
    const bool agrees = message.empty() ? rule.empty() : rule.find(message) != std::string::npos;
    if (!agrees) std::printf("expected '%s', got '%s'\n", message.c_str(), rule.c_str());
    CHECK(agrees);
  };
  ForEachMap(memory, expect);

  // These cannot be put to the driver, which would read past the lists.
  const auto kByte = CU_TENSOR_MAP_DATA_TYPE_UINT8;
  expect({memory, kByte, {}}, Box{}, "rank must be 1 to 5; got 0");
  expect({memory, kByte, {16, 4}}, Box{{16}}, "the box must have the tensor's rank; got 1");
  expect({memory, kByte, {16, 4}, {1, 16}}, Box{{16, 1}}, "a stride for each axis but the first; got 2");
  expect({memory, kByte, {16, 4, 4}}, Im2colBox{16, 1, {0}, {}, {1}},
         "an entry for each spatial axis; got 0");
  expect({memory, kByte, {1ull << 32, 1ull << 32, 2}}, Box{{16, 1, 1}}, "less than 2^40");
  expect({memory, CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B, {64}}, Box{{64}}, "the type must have whole bytes");
  expect({memory, kByte, {64}}, Box{{64}, CU_TENSOR_MAP_SWIZZLE_128B_ATOM_32B}, "the swizzle must be");
}

void TestEveryTileIsDealtOnce(const TileSchedule& schedule) {
  std::set<std::pair<int, int>> seen;
  for (int worker = 0; worker < schedule.workers; ++worker) {
    for (int turn = 0; turn < schedule.TilesOf(worker); ++turn) {
      const auto [row, column] = schedule.Tile(worker, turn);
      CHECK(0 <= row && row < schedule.rows && 0 <= column && column < schedule.columns);
      CHECK(seen.emplace(row, column).second);
    }
    CHECK(schedule.TilesOf(0) - schedule.TilesOf(worker) <= 1);
  }
  CHECK(int(seen.size()) == schedule.rows * schedule.columns);
}

void TestTheOrderSnakes() {
  const int order[2][5] = {{0, 1, 6, 7, 8}, {2, 3, 4, 5, 9}};
  for (int turn = 0; turn < 10; ++turn) {
    const auto [row, column] = TileSchedule{2, 5, 2, 1}.Tile(0, turn);
    CHECK(order[row][column] == turn);
  }
}

}  // namespace
}  // namespace jax_cluster

int main() {
  jax_cluster::TestRulesAreNamed();
  jax_cluster::TestTheOrderSnakes();
  for (const int rows : {0, 1, 7, 16}) {
    for (const int columns : {1, 5, 16}) {
      for (const int band : {1, 3, 8, INT32_MAX}) {
        for (const int workers : {1, 6, 132})
          jax_cluster::TestEveryTileIsDealtOnce({rows, columns, band, workers});
      }
    }
  }
}
