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

// Walks along a tile's rows of activations, with one pointer to four rows. The compiler would keep one
// to each, and x86 has too few registers for that: it would spill them through the multipliers' ports.
template <int Rows> struct RowWalk {
  static constexpr int kFours = ceil_div(Rows, 4);
  const std::byte* fours[kFours];
  long stride;

  TE_INLINE RowWalk(const void* x, long stride) : stride(stride) {
    TE_UNROLL for (int i = 0; i < kFours; i++) fours[i] = (const std::byte*)x + 4 * i * stride;
  }

  template <class T> TE_INLINE T at(int row, int index) const {
    return load<T>(fours[row / 4] + row % 4 * stride + index * sizeof(T));
  }

  TE_INLINE void advance(long bytes) {
    TE_UNROLL for (int i = 0; i < kFours; i++) {
      fours[i] += bytes;
      asm("" : "+r"(fours[i]));
    }
  }
};

// sums[r][v] += x[r][index] * weights[v]
template <int Rows>
TE_INLINE void add_outer(Floats (&sums)[Rows][kVectors], const RowWalk<Rows>& x, int index,
                         const Floats (&weights)[kVectors]) {
  TE_UNROLL for (int r = 0; r < Rows; r++) {
    Floats factor = splat(x.template at<float>(r, index));
    TE_UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = in_order(fma(factor, weights[v], sums[r][v]));
  }
}

template <int Rows>
TE_INLINE void add_halves_product(Floats (&sums)[Rows][kVectors], const float* x, long x_stride,
                                  const Half* halves, long halves_stride, long depth, Prefetcher ahead) {
  RowWalk<Rows> rows(x, 4 * x_stride);
  for (long k = 0; k < depth; k++, halves += halves_stride, rows.advance(4)) {
    Floats weights[kVectors];
    TE_UNROLL for (int v = 0; v < kVectors; v++) weights[v] = load_halves(halves + v * kLanes);
    add_outer(sums, rows, 0, weights);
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
