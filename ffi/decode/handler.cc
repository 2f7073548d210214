// Turns an FFI call into Params. Nothing is launched unless every buffer and attribute is as expected.
//
// Operands come in any order, named by the attribute `operands`. With b either B or 1, and ? for optional:
//
//   query [B, T, N, H]      k, v [layers, pages, page_size, K, H], or with heads first     lengths [b]
//   page_table? [b, width]  query_lengths?, window?, layer?, scale?, out_scale? [b]         sinks? [b, N]
//   draft_mask? [b, T, T]   k_scale?, v_scale? [b, layers or 1, K or 1]
//   for a step:             key, value [B, T, K, H]      cos?, sin? [b, positions, pairs]
//
// In a step with cos and sin, joined [B, T, N + 2K, H] may stand for query, key and value.
//
// The results are the output, the residual and scratch for partial results; a step adds scratch for the
// rotated query, and k and v, aliased to their operands.
//
// A write takes key, value, slots [b, T], k, v, page_table?, layer? and the scales; its results are k and v.
#include "decode/handler.h"

#include <cmath>

#include "decode/buffers.h"
#include "decode/launch.h"
#include "decode/plan.h"
#include "decode/tiling.h"

namespace jax_cluster::decode {
namespace {

constexpr int64_t kAny = Buffer::kAny;

void Check(const char* problem) { Require(!problem, problem); }

enum class Kind { kAttention, kStep, kWrite };

class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes, Kind kind)
      : operands_(Attribute<std::string_view>(attributes, "operands"), operands),
        results_(results),
        attributes_(attributes),
        kind_(kind) {
    Require(results.size() == (kind == Kind::kAttention ? 3
                               : kind == Kind::kStep    ? 6
                                                        : 2),
            "attention has 3 results, a step 6 and a write 2");
    const auto joined = kind == Kind::kStep ? operands_.TakeIfPresent("joined") : std::nullopt;
    if (joined) append_.joined_heads = Heads(*joined).size(2);
    ReadCache(Heads(joined ? *joined : operands_.Take(kind == Kind::kWrite ? "key" : "query")));
    if (kind == Kind::kWrite) {
      ReadWrite();
    } else {
      ReadTiling();
      ReadOptions();
      ReadResults();
      if (kind == Kind::kStep) ReadStep();
    }
    operands_.RequireAllTaken();
  }

  std::string Enqueue(cudaStream_t stream) const {
    if (kind_ == Kind::kWrite) return LaunchWrite(p_, append_, stream);
    return Launch(p_, kind_ == Kind::kStep ? &append_ : nullptr, stream);
  }

 private:
  static Buffer Heads(const Buffer& buffer) {
    return buffer.Expect({ffi::BF16, ffi::F16}, {kAny, kAny, kAny, kAny});
  }

  // In a write, the key stands in for the query.
  void ReadCache(const Buffer& query) {
    Shape& s = p_.shape;
    const Buffer k = operands_.Take("k").Expect({ffi::BF16, ffi::F16, ffi::F8E4M3FN, ffi::S8},
                                                {kAny, kAny, kAny, kAny, query.size(3)});
    const Buffer v =
        operands_.Take("v").Expect({k.type()}, {k.size(0), k.size(1), k.size(2), k.size(3), k.size(4)});
    query_ = query, k_ = k;
    p_.query = query.Aligned<uint16_t>(), p_.k = k.Aligned(), p_.v = v.Aligned();
    s.query = query.dtype(), s.cache = k.dtype();
    s.heads_first = Attribute<bool>(attributes_, "heads_first");
    s.batch = query.size(0), s.new_tokens = query.size(1), s.head_dim = query.size(3);
    s.layers = k.size(0), s.pages = k.size(1);
    s.page_size = k.size(s.heads_first ? 3 : 2), s.kv_heads = k.size(s.heads_first ? 2 : 3);
    const int64_t heads = query.size(2) - (append_.joined_heads ? 2 * int64_t{s.kv_heads} : 0);
    Require(heads > 0 && heads % s.kv_heads == 0, "the key heads must divide the query heads");
    s.heads_per_kv = heads / s.kv_heads;
    s.table_width = 1;
    if (const auto table = operands_.TakeIfPresent("page_table")) {
      p_.page_table = table->Expect({ffi::S32}, {Batch(), kAny}).Batched<int32_t>();
      s.table_width = table->size(1);
    }
    Check(CheckShape(s));
    p_.layer = Scalars<int32_t>("layer", ffi::S32);
    p_.k_scale = Scales("k_scale"), p_.v_scale = Scales("v_scale");
  }

  void ReadTiling() {
    Tiling& t = p_.tiling;
    const auto number = [&](const char* name) { return Attribute<int32_t>(attributes_, name); };
    t.heads = number("heads"), t.row_warps = number("row_warps"), t.token_warps = number("token_warps");
    t.warp_rows = number("warp_rows"), t.slots = number("slots");
    t.blocks = number("blocks"), t.splits = number("splits");
    t.prefetch_tiles = number("prefetch_tiles");
    t.fits_l2 = Attribute<bool>(attributes_, "fits_l2");
    t.clustered = Attribute<bool>(attributes_, "clustered");
    Check(CompleteTiling(p_.shape, t));
  }

  void ReadOptions() {
    const Shape& s = p_.shape;
    p_.lengths = operands_.Take("lengths").Expect({ffi::S32}, {Batch()}).Batched<int32_t>();
    p_.query_lengths = Scalars<int32_t>("query_lengths", ffi::S32);
    p_.window = Scalars<int32_t>("window", ffi::S32);
    p_.scale = Scalars<float>("scale", ffi::F32);
    p_.out_scale = Scalars<float>("out_scale", ffi::F32);
    if (const auto sinks = operands_.TakeIfPresent("sinks")) {
      p_.sinks = sinks->Expect({ffi::F32, ffi::BF16, ffi::F16}, {Batch(), QueryHeads()}).BatchedFloats();
    }
    if (const auto mask = operands_.TakeIfPresent("draft_mask")) {
      Require(s.new_tokens <= kMaxDraftTokens, "a draft mask can cover at most 64 tokens");
      p_.draft_mask = mask->Expect({ffi::PRED}, {Batch(), s.new_tokens, s.new_tokens}).Batched<uint8_t>();
    }
    p_.default_scale = 1 / std::sqrt(double(s.head_dim));
    p_.soft_cap = Attribute<float>(attributes_, "soft_cap");
    Require(p_.soft_cap >= 0 && std::isfinite(p_.soft_cap), "soft_cap must be finite and not negative");
  }

  void ReadResults() {
    const int batch = p_.shape.batch, tokens = p_.shape.new_tokens, heads = QueryHeads();
    const Buffer output = Result(0, "the output")
                              .Expect({ffi::BF16, ffi::F16, ffi::F8E4M3FN, ffi::F32},
                                      {batch, tokens, heads, p_.shape.head_dim});
    p_.output = output.Aligned(), p_.shape.output = output.dtype();
    p_.residual = Result(1, "the residual").Expect({ffi::F32}, {batch, tokens, heads}).Aligned<float>();
    const int64_t partials = Max<int64_t>(PartialCount(p_.tiling), 1);
    p_.partials = Result(2, "the scratch").Expect({ffi::F32}, {partials, PartialFloats(p_)}).Aligned<float>();
  }

  void ReadStep() {
    const Shape& s = p_.shape;
    if (append_.joined_heads) {
      append_.key = p_.query + int64_t{QueryHeads()} * s.head_dim;
      append_.value = append_.key + int64_t{s.kv_heads} * s.head_dim;
    } else {
      ReadNewTokens(operands_.Take("key"));
    }
    ReadNewPools();
    append_.query = p_.query;
    append_.rotated_query = NewHeads(Result(3, "the rotated query"), QueryHeads());
    append_.interleaved = Attribute<bool>(attributes_, "interleaved");
    if (const auto cos = operands_.TakeIfPresent("cos")) {
      append_.cos = cos->Expect({ffi::F32, ffi::BF16, ffi::F16}, {Batch(), kAny, kAny}).BatchedFloats();
      append_.positions = cos->size(1), append_.rotary_pairs = cos->size(2);
      append_.sin =
          operands_.Take("sin").Expect({cos->type()}, {Batch(), cos->size(1), cos->size(2)}).BatchedFloats();
      Require(append_.rotary_pairs <= s.head_dim / 2, "cos and sin can have at most H / 2 columns");
      p_.query = append_.rotated_query;
    }
    Require(!append_.joined_heads || append_.rotary_pairs, "joined heads need cos and sin");
    append_.token_blocks = (AppendedHeads(s, append_) * s.head_dim / 4 + kAppendThreads - 1) / kAppendThreads;
    p_.after_append = true;
  }

  void ReadWrite() {
    ReadNewTokens(*query_);
    ReadNewPools();
    append_.slots =
        operands_.Take("slots").Expect({ffi::S32}, {Batch(), p_.shape.new_tokens}).Batched<int32_t>();
  }

  void ReadNewTokens(const Buffer& key) {
    append_.key = NewHeads(key, p_.shape.kv_heads);
    append_.value = NewHeads(operands_.Take("value"), p_.shape.kv_heads);
  }

  void ReadNewPools() {
    const Shape& s = p_.shape;
    const auto pool = [&](const Buffer& buffer) {
      return buffer.Expect({k_->type()}, {s.layers, s.pages, k_->size(2), k_->size(3), s.head_dim}).Aligned();
    };
    Require(QueryHeads() <= kMostAppendedHeads, "a token can have at most 65536 heads");
    const size_t last = results_.size() - 1;
    Require(pool(Result(last - 1, "the new k")) == p_.k && pool(Result(last, "the new v")) == p_.v,
            "k and v must be aliased to the last two results");
  }

  uint16_t* NewHeads(const Buffer& buffer, int heads) const {
    const Shape& s = p_.shape;
    return buffer.Expect({query_->type()}, {s.batch, s.new_tokens, heads, s.head_dim}).Aligned<uint16_t>();
  }

  int QueryHeads() const { return p_.shape.kv_heads * p_.shape.heads_per_kv; }
  int64_t Batch() const { return Buffer::OneOr(p_.shape.batch); }

  template <class T>
  PerSequence<T> Scalars(const char* name, ffi::DataType type) {
    const auto buffer = operands_.TakeIfPresent(name);
    return buffer ? buffer->Expect({type}, {Batch()}).Batched<T>() : PerSequence<T>{};
  }

  CacheScale Scales(const char* name) {
    const auto scales = operands_.TakeIfPresent(name);
    if (!scales) return {};
    scales->Expect({ffi::F32}, {Batch(), Buffer::OneOr(p_.shape.layers), Buffer::OneOr(p_.shape.kv_heads)});
    return {scales->Batched<float>(), scales->size(1) == 1 ? 0 : scales->size(2),
            scales->size(2) == 1 ? 0 : 1};
  }

  Buffer Result(size_t index, const char* name) const {
    auto result = results_.get<ffi::AnyBuffer>(index);
    Require(result.has_value(), "every result must be a buffer");
    return {name, **result};
  }

  static constexpr int kMostAppendedHeads = 65536;  // Keeps a token's elements within 32 bits.

  Operands operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  Kind kind_;
  std::optional<Buffer> query_, k_;
  Params p_ = {};
  AppendParams append_ = {};
};

template <Kind kKind>
ffi::Error Handle(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  constexpr const char* kNames[] = {"decode_attention", "decode_step", "KVCache.append"};
  return RunChecked(kNames[int(kKind)],
                    [&] { return Call(operands, results, attributes, kKind).Enqueue(stream); });
}

auto Binding() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace
}  // namespace jax_cluster::decode

#define JAX_CLUSTER_DEFINE_HANDLER(symbol, kind)                                                      \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, jax_cluster::decode::Handle<jax_cluster::decode::Kind::kind>, \
                                jax_cluster::decode::Binding(), {xla::ffi::Traits::kCmdBufferCompatible})
JAX_CLUSTER_DEFINE_HANDLER(JaxClusterDecodeAttention, kAttention);
JAX_CLUSTER_DEFINE_HANDLER(JaxClusterDecodeStep, kStep);
JAX_CLUSTER_DEFINE_HANDLER(JaxClusterDecodeWrite, kWrite);
