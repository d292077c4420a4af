// TorchOps.attend, reading the pool where it lies. Within a block, keys are stored transposed, as
// [head_dim, BLOCK], so that scoring a block is the same loop as a product with weights.
#pragma once

#include <atomic>
#include <vector>

#include "elementwise.h"

constexpr int BLOCK = 16;
constexpr int BLOCK_VECS = BLOCK / LANES;

// What happens to a query or a key before attention: an RMS norm and RoPE, each only if the layer has it.
struct HeadTransform {
  const float *norm_weight = nullptr, *cos = nullptr, *sin = nullptr;  // cos and sin are [token, pair].
  int64_t num_pairs = 0;
  float eps = 0;

  // Writes element i of the result to out[i * stride]. `scratch` has room for one head.
  void apply(const float* in, int64_t token, int64_t head_dim, float* scratch, float* out, int64_t stride) const {
    if (norm_weight) {
      rms_norm_row(in, norm_weight, head_dim, eps, scratch);
      in = scratch;
    }
    for (int64_t i = 0; i < num_pairs; i++) {
      const float c = cos[token * num_pairs + i], s = sin[token * num_pairs + i];
      out[i * stride] = in[i] * c - in[i + num_pairs] * s;
      out[(i + num_pairs) * stride] = in[i + num_pairs] * c + in[i] * s;
    }
    for (int64_t i = 2 * num_pairs; i < head_dim; i++) out[i * stride] = in[i];
  }
};

inline void softmax(float* scores, int64_t count, float scale) {
  const Vec top(at::vec::reduce_all<float>([](Vec a, Vec b) { return at::vec::maximum(a, b); }, scores, count));
  at::vec::map([=](Vec score) { return ((score - top) * Vec(scale)).exp(); }, scores, scores, count);
  const Vec share(1 / at::vec::reduce_all<float>(std::plus<Vec>(), scores, count));
  at::vec::map([=](Vec score) { return score * share; }, scores, scores, count);
}

// What one token sees through one key-value head: positions `begin` up to `end` of its sequence.
struct History {
  const float *keys, *values;
  const int64_t* table;
  int64_t head_dim, begin, end;

  // Rows of the tile are query heads that share these keys. `scores` is [Heads, span], indexed by position.
  template <int Heads>
  C10_NOINLINE void attend(const float* queries, float scale, float* scores, int64_t span, float* out) const {
    constexpr int WIDE = Heads <= 4 && LANES == 16 ? 4 : PANEL_VECS;  // As many vectors as the registers allow.
    constexpr int WIDE_BLOCKS = WIDE / BLOCK_VECS;
    int64_t block = begin / BLOCK;
    for (; (block + WIDE_BLOCKS - 1) * BLOCK < end; block += WIDE_BLOCKS)
      score<Heads, WIDE_BLOCKS>(queries, block, scores, span);
    for (; block * BLOCK < end; block++) score<Heads, 1>(queries, block, scores, span);
    for (int head = 0; head < Heads; head++) softmax(scores + head * span + begin, end - begin, scale);

    int64_t column = 0;
    for (; column + WIDE * LANES <= head_dim; column += WIDE * LANES)
      mix<Heads, WIDE>(scores, span, column, LANES, out);
    for (; column < head_dim; column += LANES)
      mix<Heads, 1>(scores, span, column, std::min<int64_t>(LANES, head_dim - column), out);
  }

  // The scores of several blocks. With one block's few sums, each multiply-add would wait for the one before it.
  template <int Heads, int Blocks>
  C10_ALWAYS_INLINE void score(const float* queries, int64_t first_block, float* scores, int64_t span) const {
    constexpr int Vecs = Blocks * BLOCK_VECS;
    const float* blocks[Blocks];
    UNROLLED for (int i = 0; i < Blocks; i++) blocks[i] = keys + table[first_block + i] * BLOCK * head_dim;
    Vec sums[Heads][Vecs];
    for_each_sum<Heads, Vecs>([&](int head, int v) { sums[head][v] = Vec(0); });
    accumulate(sums, queries, head_dim, head_dim, [&](int64_t k, int v) {
      const float* strip = blocks[v / BLOCK_VECS] + k * BLOCK;
      if (v % BLOCK_VECS == 0) prefetch_ahead(strip, 512);
      return Vec::loadu(strip + v % BLOCK_VECS * LANES);
    });
    for_each_sum<Heads, Vecs>(
        [&](int head, int v) { sums[head][v].store(scores + head * span + first_block * BLOCK + v * LANES); });
  }

  // Some columns of the values' weighted sum.
  template <int Heads, int Vecs>
  C10_ALWAYS_INLINE void mix(const float* shares, int64_t span, int64_t column, int64_t lanes, float* out) const {
    Vec sums[Heads][Vecs];
    for_each_sum<Heads, Vecs>([&](int head, int v) { sums[head][v] = Vec(0); });
    for (int64_t at = begin, count; at < end; at += count) {
      count = std::min(BLOCK - at % BLOCK, end - at);
      const float* first = values + (table[at / BLOCK] * BLOCK + at % BLOCK) * head_dim + column;
      accumulate(sums, shares + at, span, count, [&](int64_t k, int v) {
        if (v * LANES % 16 == 0) prefetch_ahead(first + k * head_dim + v * LANES);
        return Vec::loadu(first + k * head_dim + v * LANES, lanes);
      });
    }
    for_each_sum<Heads, Vecs>(
        [&](int head, int v) { sums[head][v].store(out + head * head_dim + column + v * LANES, lanes); });
  }
};

// Where a step's tokens belong, checked against the shape of a layer's pool. Every layer's pool has that shape.
struct Step {
  int64_t tokens, kv_heads, capacity, head_dim, blocks;
  const int64_t *positions, *slots, *sequences, *tables;

  Step(const at::Tensor& pool, const at::Tensor& token_positions, const at::Tensor& token_slots,
       const at::Tensor& token_sequences, const at::Tensor& block_tables)
      : tokens(token_positions.size(0)), kv_heads(pool.size(1)), capacity(pool.size(2)), head_dim(pool.size(3)),
        blocks(block_tables.size(1)) {
    positions = checked_indices(token_positions, {tokens}, blocks * BLOCK, "positions");
    slots = checked_indices(token_slots, {tokens}, capacity, "slots");
    sequences = checked_indices(token_sequences, {tokens}, block_tables.size(0), "sequences");
    tables = checked_indices(block_tables, {block_tables.size(0), blocks}, capacity / BLOCK, "tables");
  }

  float* checked_pool(const at::Tensor& pool) const {
    check_tensor(pool, {2, kv_heads, capacity / BLOCK * BLOCK, head_dim}, at::kFloat, "pool");
    return pool.data_ptr<float>();
  }

  // The number of query heads, if a token's queries, keys and values are `width` numbers together.
  int64_t count_heads(int64_t width) const {
    const int64_t group = width / (kv_heads * head_dim) - 2;
    TORCH_CHECK(group > 0 && (group + 2) * kv_heads * head_dim == width, "qkv does not fit the pool");
    return group * kv_heads;
  }
};

inline void transform_and_attend(const HeadTransform& for_queries, const HeadTransform& for_keys, const Step& step,
                                 const float* qkv, int64_t heads, float* pool, int64_t window, float scale,
                                 float* out) {
  const int64_t tokens = step.tokens, kv_heads = step.kv_heads, head_dim = step.head_dim;
  const int64_t group = heads / kv_heads, span = step.blocks * BLOCK;
  auto head_of = [&](int64_t token, int64_t head) { return qkv + (token * (heads + 2 * kv_heads) + head) * head_dim; };
  auto keys_of = [&](int64_t kv) { return pool + kv * step.capacity * head_dim; };
  auto values_of = [&](int64_t kv) { return keys_of(kv_heads + kv); };

  // Write the new keys and values to their slots.
  at::parallel_for(0, tokens, BLOCK, [&](int64_t begin, int64_t end) {
    std::vector<float> scratch(head_dim);
    for (int64_t token = begin; token < end; token++)
      for (int64_t kv = 0; kv < kv_heads; kv++) {
        const int64_t slot = step.slots[token];
        float* key = keys_of(kv) + slot / BLOCK * BLOCK * head_dim + slot % BLOCK;
        for_keys.apply(head_of(token, heads + kv), token, head_dim, scratch.data(), key, BLOCK);
        std::copy_n(head_of(token, heads + kv_heads + kv), head_dim, values_of(kv) + slot * head_dim);
      }
  });

  std::atomic<int64_t> next_task = 0;  // Histories differ in length, so a thread takes a new task when it is free.
  at::parallel_for(0, kv_heads * tokens, 1, [&](int64_t, int64_t) {
    std::vector<float> queries(group * head_dim), scores(group * span), scratch(head_dim);
    for (int64_t task; (task = next_task++) < kv_heads * tokens;) {
      const int64_t kv = task / tokens, token = task % tokens, end = step.positions[token] + 1;
      for (int64_t i = 0; i < group; i++)
        for_queries.apply(head_of(token, kv * group + i), token, head_dim, scratch.data(), &queries[i * head_dim], 1);
      const int64_t begin = window > 0 ? std::max<int64_t>(0, end - window) : 0;
      const int64_t* table = step.tables + step.sequences[token] * step.blocks;
      const History history{keys_of(kv), values_of(kv), table, head_dim, begin, end};
      for_each_tile(group, [&](int64_t i, auto height) {
        history.attend<decltype(height)::value>(&queries[i * head_dim], scale, scores.data(), span,
                                                out + (token * heads + kv * group + i) * head_dim);
      });
    }
  });
}

inline at::Tensor attention(const at::Tensor& qkv, const at::Tensor& pool, const at::Tensor& positions,
                            const at::Tensor& slots, const at::Tensor& sequences, const at::Tensor& tables,
                            int64_t window, double scale) {
  const Step step(pool, positions, slots, sequences, tables);
  const float* in = checked_data<float>(qkv, {step.tokens, qkv.size(1)}, "qkv");
  const int64_t heads = step.count_heads(qkv.size(1));
  const at::Tensor mixed = at::empty({step.tokens, heads * step.head_dim}, qkv.options());
  transform_and_attend({}, {}, step, in, heads, step.checked_pool(pool), window, scale, mixed.data_ptr<float>());
  return mixed;
}
