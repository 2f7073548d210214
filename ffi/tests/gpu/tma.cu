// Tensor maps, and TMA copies of every rank.
#include "jax_cluster/tma.cuh"

#include "jax_cluster/tensor_map.h"
#include "tests/gpu/harness.cuh"
#include "tests/tensor_map_cases.h"

namespace jax_cluster {
namespace {

constexpr auto kInt = CU_TENSOR_MAP_DATA_TYPE_INT32;

template <class AnyBox>
CUtensorMap Map(const Tensor& tensor, const AnyBox& box) {
  CUtensorMap map;
  const std::string error = MakeTensorMap(&map, tensor, box);
  if (!error.empty()) std::printf("%s\n", error.c_str());
  CHECK(error.empty());
  return map;
}

template <int kRank>
struct Corner {
  int at[kRank];
  uint16_t offsets[kRank > 2 ? kRank - 2 : 1];
};

template <int kRank, bool kIm2col = false>
__global__ void Load(const __grid_constant__ CUtensorMap map, Corner<kRank> corner, int count, int* out) {
  __shared__ __align__(1024) int data[2048];
  __shared__ Barrier storage;
  for (int i = 0; i < count; ++i) data[i] = -2;
  ThreadBarrier loaded(storage);
  PrefetchTensorMap(map);
  if constexpr (kIm2col) {
    TmaLoadIm2col(data, map, corner.at, corner.offsets, loaded.Expecting(4 * count));
  } else {
    TmaPrefetch(map, corner.at);
    TmaLoad(data, map, corner.at, loaded.Expecting(4 * count), EvictFirst());
  }
  loaded.Wait();
  for (int i = 0; i < count; ++i) out[i] = data[i];
}

// Element i of the box is 1000 (i + 1).
template <int kRank, class T>
__global__ void Store(const __grid_constant__ CUtensorMap map, Corner<kRank> corner, int count, bool add) {
  __shared__ __align__(128) T data[2048];
  for (int i = 0; i < count; ++i) data[i] = 1000 * (i + 1);
  FenceAsyncProxy();
  add ? TmaReduceAdd(map, corner.at, data) : TmaStore(map, corner.at, data);
  CommitStores();
  WaitForStoresToRead();
}

template <class Sizes>
int Product(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), 1, std::multiplies<int>());
}

// The flat index in `to` of element `index` of `from`, moved by `sign * at`. -1 if it lies outside.
template <class From, class To>
int Moved(int index, const From& from, const int* at, int sign, const To& to) {
  int flat = 0, stride = 1;
  for (size_t axis = 0; axis < from.size(); index /= from[axis], stride *= to[axis], ++axis) {
    const int coordinate = int(index % from[axis]) + sign * at[axis];
    if (coordinate < 0 || coordinate >= int(to[axis])) return -1;
    flat += coordinate * stride;
  }
  return flat;
}

template <int kRank>
void TestTiledCopies() {
  std::vector<uint64_t> shape = {20, 7, 6, 5, 4};
  std::vector<uint32_t> box = {8, 4, 3, 2, 3};
  shape.resize(kRank), box.resize(kRank);
  const int size = Product(shape), count = Product(box);
  // Inside, over the far edges, and over the near ones.
  for (const auto& at : {std::vector{4, 3, 2, 1, 0}, {16, 5, 4, 4, 2}, {-4, -1, -2, -1, -1}}) {
    Corner<kRank> corner = {};
    std::copy_n(at.begin(), kRank, corner.at);
    const DeviceArray tensor = Counting(size);
    const CUtensorMap map = Map({tensor, kInt, shape}, Box{box});
    DeviceArray out(count);
    Load<<<1, 1>>>(map, corner, count, out);
    out.Expect([&](int i) { return Moved(i, box, corner.at, 1, shape) + 1; });
    if (at[0] < 0) continue;

    const auto stored = [&](int i) { return 1000 * (Moved(i, shape, corner.at, -1, box) + 1); };
    Store<kRank, int><<<1, 1>>>(map, corner, count, false);
    tensor.Expect([&](int i) { return stored(i) ? stored(i) : i + 1; });

    const DeviceArray sums = Counting<float>(size);
    Store<kRank, float>
        <<<9, 1>>>(Map({sums, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, shape}, Box{box}), corner, count, true);
    sums.Expect([&](int i) { return i + 1 + 9 * stored(i); });
  }
}

// The 16-byte pieces of row r are permuted by XOR with r % 8.
void TestSwizzleAndStrides() {
  const DeviceArray tensor = Counting(16 * 40);
  DeviceArray out(16 * 32);
  const CUtensorMap map = Map({tensor, kInt, {32, 16}, {4 * 40}}, Box{{32, 16}, CU_TENSOR_MAP_SWIZZLE_128B});
  Load<<<1, 1>>>(map, Corner<2>{}, 16 * 32, out);
  out.Expect([](int i) { return i / 32 * 40 + (i % 32 ^ i / 32 % 8 * 4) + 1; });
}

template <int kRank>
void TestIm2col() {
  constexpr int kAxes = kRank - 2, kImages = 2;
  std::vector<uint64_t> shape = {12, 7, 5, 4};
  Im2colBox box = {8, 200, {-2, -1, 1}, {0, -2, 1}, {2, 1, 3}};
  shape.resize(kAxes + 1), shape.push_back(kImages);
  box.lower.resize(kAxes), box.upper.resize(kAxes), box.steps.resize(kAxes);
  Corner<kRank> corner = {{4}, {}};
  for (int i = 0; i < kAxes; ++i) corner.at[1 + i] = box.lower[i], corner.offsets[i] = 2 - i;
  corner.at[1] += box.steps[0];  // Starts at the second pixel, and runs on past the last image.

  const DeviceArray tensor = Counting(Product(shape));
  DeviceArray out(box.channels * box.pixels);
  Load<kRank, true><<<1, 1>>>(Map({tensor, kInt, shape}, box), corner, box.channels * box.pixels, out);
  out.Expect([&](int i) {
    int pixel = i / box.channels + 1, place[kRank] = {4 + i % int(box.channels)};
    for (int axis = 0; axis < kAxes; ++axis) {
      const int positions =
          (int(shape[1 + axis]) + box.upper[axis] - box.lower[axis] - 1) / box.steps[axis] + 1;
      place[1 + axis] = box.lower[axis] + pixel % positions * box.steps[axis] + corner.offsets[axis];
      pixel /= positions;
    }
    place[kRank - 1] = pixel;
    return Moved(0, shape, place, 1, shape) + 1;
  });
}

void TestTheDriverAgreesWithTheRules() {
  const DeviceArray<char> memory(1024);
  int number = 0;
  ForEachMap(memory, [&](const Tensor& tensor, const auto& box, const std::string& message) {
    CUtensorMap map;
    const bool refused = internal::Encode(&map, tensor, box) != CUDA_SUCCESS;
    CHECK(MakeTensorMap(&map, tensor, box).find(message) != std::string::npos);
    if (refused == message.empty()) {
      std::printf("the driver %s map %d ('%s')\n", refused ? "refused" : "accepted", number, message.c_str());
      failed = true;
    }
    ++number;
  });
}

}  // namespace
}  // namespace jax_cluster

int main() {
  using namespace jax_cluster;
  RUN(TestTiledCopies<1>());
  RUN(TestTiledCopies<2>());
  RUN(TestTiledCopies<3>());
  RUN(TestTiledCopies<4>());
  RUN(TestTiledCopies<5>());
  RUN(TestSwizzleAndStrides());
  RUN(TestIm2col<3>());
  RUN(TestIm2col<4>());
  RUN(TestIm2col<5>());
  RUN(TestTheDriverAgreesWithTheRules());
  return failed;
}
