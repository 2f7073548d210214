// Checks the decode kernels' work plan and index arithmetic on the host, against slow and obvious versions.
#include "decode/plan.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "decode/tiling.h"

#define CHECK(condition)                                                            \
  if (!(condition)) {                                                               \
    std::printf("line %d, in trial %d: %s\n", __LINE__, current_trial, #condition); \
    std::exit(1);                                                                   \
  }

namespace jax_cluster::decode {
namespace {

int current_trial;
std::mt19937 random_bits(0);

int Below(int limit) { return random_bits() % limit; }
int OneOf(std::vector<int> choices) { return choices[Below(choices.size())]; }
int OftenGarbage(int value) { return Below(4) ? value : OneOf({0, -1, INT32_MIN, INT32_MAX, INT32_MAX - 3}); }

// A random call, and the buffers that the plan reads.
struct Call {
  Params p = {};
  std::vector<int32_t> lengths, query_lengths, windows;
  std::vector<uint8_t> mask;

  Call() {
    Shape& s = p.shape;
    s.batch = OneOf({1, 2, 7, 50}), s.new_tokens = OneOf({1, 3, 64}), s.heads_per_kv = OneOf({1, 4, 7});
    s.kv_heads = OneOf({1, 3, 8}), s.head_dim = OneOf({64, 96, 128, 256});
    s.layers = 2, s.pages = 3, s.table_width = OneOf({1, 5, 9}), s.heads_first = Below(2);
    s.page_size = s.table_width == 1 ? 1 + Below(300) : OneOf({8, 16, 24, 256});
    s.cache = Below(2) ? Dtype::kBfloat16 : Dtype::kInt8;
    CHECK(!CheckShape(s));
    Tiling& t = p.tiling;
    do {
      t = {};
      t.heads = 1 + Below(8), t.row_warps = 1 + Below(3), t.token_warps = 1 << Below(4);
      t.warp_rows = OneOf({8, 16}), t.slots = 4, t.blocks = OneOf({1, 5, 132});
    } while (CompleteTiling(s, t));
    t.splits = OneOf({0, 0, 0, 1, 3, 20});
    if (t.splits) t.blocks = s.batch * t.units * t.splits;
    CHECK(!CompleteTiling(s, t));

    for (int i = 0; i < s.batch; ++i) {
      lengths.push_back(OftenGarbage(Below(t.capacity + 70)));
      query_lengths.push_back(OftenGarbage(Below(s.new_tokens + 1)));
      windows.push_back(OftenGarbage(Below(Below(2) ? 10 : 300)));
    }
    for (int i = 0; i < s.new_tokens * s.new_tokens; ++i) mask.push_back(Below(2));
    p.lengths = {lengths.data(), 1};
    if (Below(2)) p.query_lengths = {query_lengths.data(), 1};
    if (Below(2)) p.window = {windows.data(), 1};
    if (Below(2)) p.draft_mask = {mask.data(), 0};
  }
};

Share ShareOf(const Params& p, int block, int total) {
  if (p.tiling.splits) return StaticShare(p, block);
  const EvenCut cut(total, p.tiling.blocks);
  return cut.Size(block) ? ShareAt(p, Sequence(p, 0), cut.Begin(block), cut.Size(block)) : Share{};
}

// Every tile is taken once, the blocks' loads are even, and merging finds exactly the partial results.
void CheckPlan(const Params& p) {
  const Tiling& t = p.tiling;
  int total = 0;
  for (int i = 0; i < p.shape.batch; ++i) total += TilesOf(p, Sequence(p, i));
  using Unit = std::vector<int>;  // Sequence, first head and first row.
  std::map<Unit, int> tiles_taken;
  std::map<Unit, std::vector<int>> blocks_of;
  std::set<int> partials;
  for (int block = 0; block < t.blocks; ++block) {
    const Share guess = StaticShare(p, block);
    CHECK(guess.sequence.index < p.shape.batch && guess.unit < t.units && guess.later == 0);
    Share share = ShareOf(p, block, total);
    const int count = share.last - share.first + share.later;
    if (!t.splits) CHECK(count == total / t.blocks || count == total / t.blocks + 1);
    if (share.IsEmpty()) continue;
    do {
      CHECK(share.sequence.index < p.shape.batch);
      CHECK(share.FirstHead(t) + t.heads <= p.shape.kv_heads && share.FirstRow(t) < t.rows);
      const Unit unit = {share.sequence.index, share.FirstHead(t), share.FirstRow(t)};
      CHECK(share.first == tiles_taken[unit] && share.first < share.last);
      tiles_taken[unit] = share.last;
      blocks_of[unit].push_back(block);
      const int partial = PartialIndex(t, block, share.first == 0);
      if (!share.IsWholeUnit()) CHECK(partial < PartialCount(t) && partials.insert(partial).second);
    } while (share.Advance(p));
  }
  CHECK(int(tiles_taken.size()) == p.shape.batch * t.units && t.row_groups * t.unit_rows >= t.rows);
  for (const auto& [unit, tiles] : tiles_taken) CHECK(tiles == Sequence(p, unit[0]).tiles);
  for (const auto& [unit, blocks] : blocks_of) {
    for (size_t i = 1; i < blocks.size(); ++i) {
      const Share share = ShareOf(p, blocks[i], total);
      const Parts parts = PartsOf(t, share, blocks[i], total);
      CHECK(share.first > 0 && blocks[i] == blocks[0] + int(i));
      CHECK(parts.first_block == blocks[0] && parts.count == int(blocks.size()));
    }
  }
}

// The documented rule, in 64 bits.
void CheckVisibility(const Call& call, int index) {
  const Params& p = call.p;
  const int tokens = p.shape.new_tokens, count = Clamp(p.query_lengths.ValueOr(index, tokens), 0, tokens);
  const int64_t length = call.lengths[index], first = Max<int64_t>(length, 0) - count;
  const int64_t window = p.window.ValueOr(index, INT32_MAX);
  const bool is_tree = p.draft_mask.data;
  const auto attends = [&](int i, int j) { return is_tree ? call.mask[i * tokens + j] != 0 : j <= i; };
  const Sequence sequence(p, index);
  std::vector<int64_t> positions;
  std::vector<uint64_t> rows(kMaxDraftTokens, random_bits());
  for (int i = 0; i < count; ++i) {
    int seen = 0;
    for (int j = 0; j < count; ++j) seen += attends(i, j);
    positions.push_back(first + Max(seen, 1) - 1);
    if (is_tree) rows[i] = DraftRow(p, sequence, i);
  }
  for (int slot = 0; slot < p.tiling.capacity + 130; ++slot) {
    const bool is_open = sequence.OpenBegin() <= slot && slot < sequence.OpenEnd(is_tree);
    const int tile = (slot >> p.tiling.tile_shift) - sequence.first_tile;
    for (int i = 0; i < tokens; ++i) {
      bool sees = i < count && slot < length && slot < p.tiling.capacity && window >= 0;
      sees = sees && (slot < first || attends(i, slot - first));
      sees = sees && positions[i] - (slot < first ? slot : positions[slot - first]) <= window;
      CHECK((is_tree ? sequence.SeesInTree(i, slot, rows.data()) : sequence.Sees(i, slot)) == sees);
      if (sees) CHECK(0 <= tile && tile < sequence.tiles);
      if (is_open && i < count) CHECK(sees);
    }
  }
}

// TMA writes a box densely, then XORs bits 4 and up of each address with bits 7 and up.
void CheckSlotLayout(const Params& p) {
  const Tiling& t = p.tiling;
  const int head_bytes = p.shape.head_dim * BytesOf(p.shape.cache), panel = PanelBytes(head_bytes);
  const int copy_tokens = 1 << t.copy_shift;
  CHECK(p.shape.table_width == 1 || p.shape.page_size % copy_tokens == 0);
  CHECK(t.copy_bytes % (8 * panel) == 0 && t.copy_bytes % 128 == 0 && t.tile_shift - t.copy_shift <= 5);
  uint32_t dense = 0;
  for (int first = 0; first < 1 << t.tile_shift; first += copy_tokens) {
    for (int head = 0; head < t.heads; ++head) {
      for (int panels = 0; panels < head_bytes / panel; ++panels) {
        for (int token = first; token < first + copy_tokens; ++token) {
          for (int byte = 0; byte < panel; byte += 16, dense += 16) {
            const uint32_t written = dense ^ (dense / 128 % (panel / 16) * 16);
            const uint32_t in_first_panel =
                SlotOffset(t, head_bytes, head, token, byte % 32) ^ (byte / 32 * 32);
            CHECK(in_first_panel + panels * panel * copy_tokens == written);
          }
        }
      }
    }
  }
  CHECK(int(dense) == t.slot_bytes);
  if (WarpSpans(head_bytes, t.warp_rows) == 1) return;
  const int token = (1 << t.tile_shift) - 2 * kSpanTokens + Below(kSpanTokens), head = Below(t.heads);
  CHECK(SlotOffset(t, head_bytes, head, token + kSpanTokens, 16) ==
        SlotOffset(t, head_bytes, head, token, 16) + SlotOffset(t, head_bytes, 0, kSpanTokens, 0));
}

void CheckPoolIndices(Params p) {
  Shape& s = p.shape;
  for (int entry : {-1, INT32_MIN, s.pages, INT32_MAX}) CHECK(PoolPage(p, 1, entry) == -1);
  for (const int32_t layer : {-1, INT32_MIN, s.layers, INT32_MAX}) {
    p.layer = {&layer, 0};
    CHECK(PoolPage(p, LayerOf(p, 0), 0) == -1);
  }
  s.pages = 1 << 29;
  const int last_page = PoolPage(p, s.layers - 1, s.pages - 1);
  int64_t expected = (int64_t{s.layers} * s.pages - 1) * s.page_size * s.kv_heads * s.head_dim;
  for (int row = 0; row < s.page_size * s.kv_heads; ++row, expected += s.head_dim) {
    const int token = s.heads_first ? row % s.page_size : row / s.kv_heads;
    const int head = s.heads_first ? row / s.page_size : row % s.kv_heads;
    CHECK(PoolOffset(s, last_page, 2 * s.page_size + token, head) == expected);
  }
}

void CheckQueryIndices(const Shape& s) {
  int64_t expected = int64_t{s.batch - 1} * s.new_tokens * s.kv_heads * s.heads_per_kv;
  for (int token = 0; token < s.new_tokens; ++token) {
    for (int head = 0; head < s.kv_heads * s.heads_per_kv; ++head) {
      const int row = token * s.heads_per_kv + head % s.heads_per_kv;
      CHECK(QueryIndex(s, s.batch - 1, head / s.heads_per_kv, row) == expected++);
    }
  }
}

void CheckDivisor() {
  const int value = OneOf({1, 1 << Below(31), 1 + Below(300), 1 + Below(INT32_MAX), INT32_MAX});
  const int multiple = INT32_MAX / value * value;
  for (int n : {0, value - 1, value, multiple - 1, multiple, INT32_MAX, Below(INT32_MAX)}) {
    CHECK(n / Divisor(value) == n / value && n % Divisor(value) == n % value);
  }
}

}  // namespace
}  // namespace jax_cluster::decode

int main() {
  using namespace jax_cluster::decode;
  for (current_trial = 0; current_trial < 1500; ++current_trial) {
    CheckDivisor();
    const Call call;
    CheckPlan(call.p);
    CheckVisibility(call, Below(call.p.shape.batch));
    CheckSlotLayout(call.p);
    CheckPoolIndices(call.p);
    CheckQueryIndices(call.p.shape);
  }
}
