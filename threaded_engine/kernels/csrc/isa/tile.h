// The register tile that matrix products and attention share.
#pragma once

#include "simd.h"

namespace te {
namespace {

template <int N> struct Count {
  static constexpr int value = N;
};

// Calls body(Count<rows>), so that a tile's size is a constant and its sums stay in registers.
template <int Most, class Body> TE_INLINE void with_rows(long rows, Body body) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, body);
  }
  body(Count<Most>{});
}

// Walks over memory that a later tile will read, a little at each turn of the inner loop.
struct Prefetcher {
  const std::byte* next;
  long step;

  // `step` is for a whole turn.
  template <long Bytes, long TurnBytes = Bytes> TE_INLINE void advance() {
    TE_UNROLL for (long line = 0; line < Bytes; line += 64) __builtin_prefetch(next + line, 0, 2);
    next += step / (TurnBytes / Bytes);
  }
};

// sums[r][v] += x[r * stride] * weights[v]
template <int Rows>
TE_INLINE void add_outer(Floats (&sums)[Rows][kVectors], const float* x, long stride,
                         const Floats (&weights)[kVectors]) {
  TE_UNROLL for (int r = 0; r < Rows; r++) {
    Floats factor = splat(x[r * stride]);
    TE_UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = in_order(fma(factor, weights[v], sums[r][v]));
  }
}

template <int Rows>
TE_INLINE void add_halves_product(Floats (&sums)[Rows][kVectors], const float* x, long x_stride,
                                  const Half* halves, long halves_stride, long depth, Prefetcher ahead) {
  for (long k = 0; k < depth; k++, halves += halves_stride) {
    Floats weights[kVectors];
    TE_UNROLL for (int v = 0; v < kVectors; v++) weights[v] = load_halves(halves + v * kLanes);
    add_outer(sums, x + k, x_stride, weights);
    ahead.advance<2 * kWidth>();
  }
}

template <int Rows> TE_INLINE void add_tile(Floats (&sums)[Rows][kVectors], const float* from, long stride) {
  TE_UNROLL for (int r = 0; r < Rows; r++) {
    TE_UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] += load<Floats>(from + r * stride + v * kLanes);
  }
}

template <int Rows> TE_INLINE void store_tile(float* to, long stride, const Floats (&sums)[Rows][kVectors]) {
  TE_UNROLL for (int r = 0; r < Rows; r++) {
    TE_UNROLL for (int v = 0; v < kVectors; v++) store(to + r * stride + v * kLanes, sums[r][v]);
  }
}

}  // namespace
}  // namespace te
