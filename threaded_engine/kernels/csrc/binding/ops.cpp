#include "binding/ops.h"

#include <numeric>

namespace te::ops {
namespace {

mx::Shape with_columns(mx::Shape shape, long columns) {
  shape.back() = columns;
  return shape;
}

// Reads a 4-D array where it lies, as a slice of a cache should be; copies it only if it must.
Vectors vectors_of(const Tensor& t, std::vector<float>& spare) {
  const auto& n = t.shape;
  const auto& s = t.strides;
  if (n[3] == 1 || s[3] == 1) return {t.data(), {s[0], s[1], s[2]}};
  spare.reserve(t.size);
  for (long row = 0; row < t.rows(); row++) {
    const float* from = t.data() + row / n[2] / n[1] * s[0] + row / n[2] % n[1] * s[1] + row % n[2] * s[2];
    for (long i = 0; i < n[3]; i++) spare.push_back(from[i * s[3]]);
  }
  return {spare.data(), {long(n[1]) * n[2] * n[3], long(n[2]) * n[3], n[3]}};
}

float kth_largest(const float* values, long size, long k) {
  if (k <= 0 || k >= size) return -std::numeric_limits<float>::infinity();
  std::vector<float> largest(k);
  std::partial_sort_copy(values, values + size, largest.begin(), largest.end(), std::greater());
  return largest.back();
}

}  // namespace

Array linear(const Array& x, const Matrix& matrix) {
  require(x.ndim() > 0 && x.shape(-1) == matrix.inputs(), "the input does not fit the matrix");
  return lazy("PackedLinear", with_columns(x.shape(), matrix.outputs()), mx::float32, {dense(x)},
              [matrix](Pool& pool, const Tensors& in, const Tensor& out) {
                multiply(pool, make_operands(pool, matrix, out.rows(), in[0].data()),
                         {{&matrix, out.data()}});
              });
}

Array embed(const Array& ids, const Matrix& matrix) {
  mx::Shape shape = ids.shape();
  shape.push_back(matrix.inputs());
  return lazy("PackedEmbedding", shape, mx::float32, {dense(ids, mx::int32)},
              [matrix](Pool& pool, const Tensors& in, const Tensor& out) {
                pool.run_rows(out.rows(), out.columns(), [&](long r, Scratch&) {
                  // Some vision models look up placeholder ids past the table, then overwrite those rows.
                  const long id = std::clamp<long>(in[0].data<int32_t>()[r], 0, matrix.outputs() - 1);
                  matrix.read_row(id, out.data() + r * out.columns());
                });
              });
}

Array expert_linear(const Array& x, const Array& chosen, const Experts& experts) {
  const Matrix& first = experts.shared->at(0);
  require(x.ndim() == 2 && x.shape(1) == first.inputs() && x.shape(0) > 0 && chosen.size() % x.shape(0) == 0,
          "the input does not fit the experts");
  return lazy("PackedExperts", {int(chosen.size()), int(first.outputs())}, mx::float32,
              {dense(x), dense(chosen, mx::uint32)},
              [experts = experts.shared](Pool& pool, const Tensors& in, const Tensor& out) {
                multiply_experts(pool, *experts, in[0].data(), in[0].rows(), in[1].data<uint32_t>(),
                                 out.rows(), out.data());
              });
}

Array norm(const Array& x, MaybeArray weight, MaybeArray bias, float eps, bool centred) {
  require(x.ndim() > 0, "a norm needs an axis");
  std::vector<Array> inputs{dense(x)};
  for (const MaybeArray& vector : {weight, bias}) {
    if (!vector) continue;
    require(long(vector->size()) == x.shape(-1), "a norm's weight and bias must match the last axis");
    inputs.push_back(dense(*vector));
  }
  return lazy("Norm", x.shape(), mx::float32, std::move(inputs),
              [eps, centred, scaled = bool(weight), shifted = bool(bias)](Pool& pool, const Tensors& in,
                                                                          const Tensor& out) {
                const float *weight = scaled ? in[1].data() : nullptr,
                            *bias = shifted ? in.back().data() : nullptr;
                const long size = out.columns();
                pool.run_rows(out.rows(), size, [&](long r, Scratch&) {
                  const float* x = in[0].data() + r * size;
                  float* y = out.data() + r * size;
                  centred ? kernels().layer_norm(x, weight, bias, eps, size, y)
                          : kernels().rms_norm(x, weight, eps, size, y);
                });
              });
}

Array activate(const Array& x, Activation kind, MaybeArray factor) {
  require(!factor || factor->shape() == x.shape(), "the factor must be shaped like the input");
  std::vector<Array> inputs{dense(x)};
  if (factor) inputs.push_back(dense(*factor));
  return lazy("Activation", x.shape(), mx::float32, std::move(inputs),
              [kind](Pool& pool, const Tensors& in, const Tensor& out) {
                const long size = out.columns();
                pool.run_rows(out.rows(), size, [&](long r, Scratch&) {
                  const float* factor = in.size() > 1 ? in[1].data() + r * size : nullptr;
                  kernels().activate(kind, in[0].data() + r * size, factor, size, out.data() + r * size);
                });
              });
}

Array rope(const Array& x, const Array& periods, const Array& offsets, bool traditional, float scale) {
  require(x.ndim() >= 3 && 2 * long(periods.size()) <= x.shape(-1),
          "rope needs (batch, ..., positions, dims)");
  require(offsets.size() == 1 || long(offsets.size()) == x.shape(0),
          "rope needs one offset, or one per batch row");
  const Rope rope{long(periods.size()), traditional, scale};
  return lazy("Rope", x.shape(), mx::float32, {dense(x), dense(periods), dense(offsets, mx::int32)},
              [rope](Pool& pool, const Tensors& in, const Tensor& out) {
                const long batch = out.shape[0], length = out.shape[out.shape.size() - 2],
                           dim = out.columns();
                const long heads = out.rows() / (batch * length);
                pool.run_rows(batch * length, heads * dim, [&](long index, Scratch& scratch) {
                  const long b = index / length, t = index % length;
                  float* turn = scratch.get(2 * rope.pairs);
                  rope.angles(in[1].data(), in[2].data<int32_t>()[b % in[2].size] + t, turn);
                  for (long h = 0; h < heads; h++) {
                    const long at = ((b * heads + h) * length + t) * dim;
                    std::copy_n(in[0].data() + at, dim, out.data() + at);
                    rope.rotate(turn, out.data() + at);
                  }
                });
              });
}

Array attention(const Array& q, const Array& k, const Array& v, float scale, bool causal, MaybeArray mask,
                MaybeArray sinks, long oldest) {
  require(q.ndim() == 4 && k.ndim() == 4 && v.ndim() == 4, "attention takes (batch, heads, positions, dims)");
  require(q.shape(0) == k.shape(0) && k.size() > 0 && q.shape(1) % k.shape(1) == 0 &&
              q.shape(3) == k.shape(3) && with_columns(k.shape(), v.shape(3)) == v.shape() && oldest >= 0,
          "queries, keys and values do not fit each other");
  require(!sinks || long(sinks->size()) == q.shape(1), "attention needs one sink per head");
  auto floats = [](const Array& a) { return mx::astype(a, mx::float32, cpu()); };
  std::vector<Array> inputs{floats(q), floats(k), floats(v)};
  if (mask) inputs.push_back(mx::broadcast_to(floats(*mask), with_columns(q.shape(), k.shape(2)), cpu()));
  if (sinks) inputs.push_back(dense(*sinks));
  const Heads heads{q.shape(1), k.shape(1), k.shape(3), v.shape(3), scale};
  // Stored by position, so that the transpose that follows in every model costs nothing.
  Array result =
      lazy("Attention", {q.shape(0), q.shape(2), q.shape(1), v.shape(3)}, mx::float32, std::move(inputs),
           [=, masked = bool(mask), sunk = bool(sinks)](Pool& pool, const Tensors& in, const Tensor& out) {
             std::vector<float> spare[4];
             DenseAttention{heads,
                            in[0].shape[0],
                            in[0].shape[2],
                            in[1].shape[2],
                            vectors_of(in[0], spare[0]),
                            vectors_of(in[1], spare[1]),
                            vectors_of(in[2], spare[2]),
                            masked ? vectors_of(in[3], spare[3]) : Vectors{},
                            sunk ? in.back().data() : nullptr,
                            causal,
                            oldest}
                 .run(pool, out.data());
           });
  return mx::transpose(result, {0, 2, 1, 3}, cpu());
}

Array sample(const Array& logits, std::vector<DrawSettings> draws) {
  require(logits.ndim() == 2 && logits.shape(0) == long(draws.size()), "sampling needs one draw per row");
  return lazy("Sample", {logits.shape(0)}, mx::int32, {dense(logits)},
              [draws](Pool& pool, const Tensors& in, const Tensor& out) {
                const long size = in[0].columns();
                pool.run(draws.size(), [&](long r, Scratch& scratch) {
                  const auto [temperature, top_k, top_p, min_p, key] = draws[r];
                  const float* row = in[0].data() + r * size;
                  const Draw draw{temperature, kth_largest(row, size, temperature ? top_k : 0), top_p, min_p,
                                  key};
                  out.data<int32_t>()[r] =
                      kernels().sample(row, size, draw, scratch.get(2 * (size + kernels().width)));
                });
              });
}

Array decode(const Handle<Decoder>& handle, const Array& embeddings, std::vector<PagedCache*> caches,
             const std::vector<long>& tokens, const std::vector<long>& wanted) {
  const auto decoder = handle.shared;
  require(tokens.size() == caches.size() && wanted.size() == caches.size(), "each cache needs its counts");
  const int rows = std::reduce(tokens.begin(), tokens.end());
  require(embeddings.shape() == mx::Shape{rows, int(decoder->hidden_size())},
          "the embeddings do not fit the step");
  std::vector<Segment> segments;
  std::vector<PagedCache> kept;
  for (size_t i = 0; i < caches.size(); i++) {
    require(caches[i]->page_bytes() == decoder->page_bytes(), "the cache belongs to another model");
    require(0 <= wanted[i] && wanted[i] <= tokens[i], "logits can be made only for the step's tokens");
    const long position = caches[i]->length();
    segments.push_back({caches[i]->extend(tokens[i]), position, tokens[i], wanted[i]});
    kept.push_back(*caches[i]);
  }
  // An empty result would never be computed, and the caches would stay unwritten.
  const int logit_rows = std::max(1L, std::reduce(wanted.begin(), wanted.end()));
  return lazy("Decoder", {logit_rows, int(decoder->vocab_size())}, mx::float32, {dense(embeddings)},
              [decoder, segments, kept](Pool& pool, const Tensors& in, const Tensor& out) {
                decoder->step(pool, segments, in[0].data(), out.data());
              });
}

}  // namespace te::ops
