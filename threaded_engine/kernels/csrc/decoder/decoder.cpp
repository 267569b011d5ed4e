#include "decoder/decoder.h"

#include <stdexcept>

namespace te {

Decoder::Decoder(std::vector<Layer> layers, Norm final_norm, Matrix head, Heads heads, Rope rope,
                 std::vector<float> periods)
    : layers_(std::move(layers)),
      final_norm_(std::move(final_norm)),
      head_(std::move(head)),
      heads_(heads),
      rope_(rope),
      periods_(std::move(periods)) {
  const long hidden = hidden_size(), dim = heads.key_dim;
  auto has_size = [](const std::optional<Norm>& norm, long size) {
    return !norm || long(norm->weight.size()) == size;
  };
  auto maps = [](const Matrix& m, long inputs, long outputs) {
    return m.inputs() == inputs && m.outputs() == outputs;
  };
  bool fits = heads.key_heads > 0 && heads.query_heads % heads.key_heads == 0 && 2 * rope.pairs <= dim &&
              has_size(final_norm_, hidden);
  for (const Layer& l : layers_) {
    const long wide = l.gate.outputs();
    fits = fits && has_size(l.attention_norm, hidden) && has_size(l.mlp_norm, hidden) &&
           has_size(l.query_norm, dim) && has_size(l.key_norm, dim) &&
           maps(l.query, hidden, heads.query_heads * dim) && maps(l.key, hidden, heads.key_heads * dim) &&
           maps(l.value, hidden, heads.key_heads * dim) && maps(l.output, heads.query_heads * dim, hidden) &&
           maps(l.up, hidden, wide) && maps(l.down, wide, hidden) && l.query.shares_operands_with(l.key) &&
           l.query.shares_operands_with(l.value) && l.gate.shares_operands_with(l.up);
    widest_mlp_ = std::max(widest_mlp_, wide);
  }
  if (!fits) throw std::invalid_argument("the layers' shapes or formats do not fit the fused decoder");
}

// The activations of one step, one row per token.
struct Decoder::Pass {
  struct Token {
    const Segment* segment;
    long position;
  };

  const Decoder& model;
  Pool& pool;
  const std::vector<Segment>& segments;
  const long dim, hidden_size, query_size, key_size, turn_size;
  std::vector<Token> tokens;
  float *hidden, *queries, *keys, *values, *attended, *wide, *turns;

  Pass(const Decoder& model, Pool& pool, const std::vector<Segment>& segments, const float* embeddings)
      : model(model),
        pool(pool),
        segments(segments),
        dim(model.heads_.key_dim),
        hidden_size(model.hidden_size()),
        query_size(model.heads_.query_heads * dim),
        key_size(model.heads_.key_heads * dim),
        turn_size(2 * model.rope_.pairs) {
    for (const Segment& segment : segments) {
      for (long t = 0; t < segment.tokens; t++) tokens.push_back({&segment, segment.position + t});
    }
    const std::pair<float**, long> buffers[] = {
        {&hidden, hidden_size},  {&queries, query_size},     {&keys, key_size},  {&values, key_size},
        {&attended, query_size}, {&wide, model.widest_mlp_}, {&turns, turn_size}};
    long total = 0;
    for (auto [buffer, size] : buffers) total += round_up(rows() * size, 16);
    float* next = pool.work.get(total);
    for (auto [buffer, size] : buffers) *buffer = next, next += round_up(rows() * size, 16);

    pool.run_rows(rows(), hidden_size, [&](long r, Scratch&) {
      std::copy_n(embeddings + r * hidden_size, hidden_size, hidden + r * hidden_size);
      model.rope_.angles(model.periods_.data(), tokens[r].position, turns + r * turn_size);
    });
  }

  long rows() const { return tokens.size(); }

  Operands normed(const Norm& norm, const Matrix& matrix) {
    return build_operands(pool, matrix, rows(), [&](long r, float* buffer) {
      return norm.apply(hidden + r * hidden_size, buffer);
    });
  }

  void place(float* vector, const std::optional<Norm>& norm, long row) const {
    if (norm) norm->apply(vector, vector);
    model.rope_.rotate(turns + row * turn_size, vector);
  }

  void project(const Layer& layer, long offset) {
    multiply(pool, normed(layer.attention_norm, layer.query),
             {{&layer.query, queries}, {&layer.key, keys}, {&layer.value, values}});
    const long head_halves = model.heads_.head_halves();
    pool.run_rows(rows(), key_size, [&](long r, Scratch&) {
      const auto [segment, position] = tokens[r];
      for (long at = 0; at < query_size; at += dim) place(queries + r * query_size + at, layer.query_norm, r);
      Half* head = segment->pages[position / kPageTokens] + offset;
      for (long at = r * key_size; at < (r + 1) * key_size; at += dim, head += head_halves) {
        place(keys + at, layer.key_norm, r);
        kernels().store_position(head, position % kPageTokens, keys + at, dim, values + at, dim);
      }
    });
  }

  // Once the last layer's keys and values are stored, only rows that want logits matter.
  void keep_wanted_rows() {
    long kept = 0;
    for (long r = 0; r < rows(); r++) {
      const auto [segment, position] = tokens[r];
      if (position < segment->position + segment->tokens - segment->wanted) continue;
      std::memmove(hidden + kept * hidden_size, hidden + r * hidden_size, 4 * hidden_size);
      std::memmove(queries + kept * query_size, queries + r * query_size, 4 * query_size);
      tokens[kept++] = tokens[r];
    }
    tokens.resize(kept);
  }

  void mix_positions(const Layer& layer, long offset) {
    std::vector<QuerySet> sets;
    std::vector<long> first_rows;
    for (long r = 0; r < rows(); r++) {
      if (r == 0 || tokens[r].segment != tokens[r - 1].segment) {
        sets.push_back({tokens[r].segment->pages.data(), offset, 0});
        first_rows.push_back(r);
      }
      sets.back().tokens++;
    }
    attend(pool, model.heads_, sets, [&](long set, long token, long head) {
      const long r = first_rows[set] + token, at = r * query_size + head * dim;
      return Query{queries + at, attended + at, tokens[r].position + 1, nullptr, kNoSink};
    });
    multiply(pool, make_operands(pool, layer.output, rows(), attended), {{&layer.output, hidden, true}});
  }

  void feed_forward(const Layer& layer) {
    multiply_gated(pool, normed(layer.mlp_norm, layer.gate), layer.gate, layer.up, wide);
    multiply(pool, make_operands(pool, layer.down, rows(), wide), {{&layer.down, hidden, true}});
  }
};

void Decoder::step(Pool& pool, const std::vector<Segment>& segments, const float* embeddings,
                   float* logits) const {
  Pass pass(*this, pool, segments, embeddings);
  for (size_t index = 0; index < layers_.size(); index++) {
    const long offset = index * layer_halves();
    pass.project(layers_[index], offset);
    if (index + 1 == layers_.size()) pass.keep_wanted_rows();
    pass.mix_positions(layers_[index], offset);
    pass.feed_forward(layers_[index]);
  }
  multiply(pool, pass.normed(final_norm_, head_), {{&head_, logits}});
}

}  // namespace te
