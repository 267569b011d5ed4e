// The matrix product over a range of panels, for every weight format.
#pragma once

#include "dense.h"
#include "quantized.h"

namespace te {
namespace {

// How far ahead of a panel's only tile its weights are fetched, in bytes.
TE_INLINE long streaming_lead(long rows) {
  if (rows > 1) return 8192;
#if defined(TE_AVX512_BF16) && !defined(TE_EMULATED)
  // One row keeps pace with the prefetcher of AMD's Zen 4, which hints only disturb.
  if (__builtin_cpu_is("amd")) return 0;
#endif
  return 2048;
}

template <class Body> TE_INLINE auto with_format(Format format, Body body) {
  switch (format) {
    case Format::F32: return body(F32Weights{});
    case Format::F16: return body(F16Weights{});
    case Format::BF16: return body(BF16Weights{});
    case Format::ExactBF16: return body(ExactBF16Weights{});
    case Format::Q8: return body(Q8Weights{});
    case Format::MXFP4: return body(Fp4Weights{});
    default: return body(Q4Weights{});
  }
}

// An odd number of cache lines, so that a tile's rows do not fall into the same cache set.
long operand_bytes(const Panels& w) {
  return 64 * (ceil_div(with_format(w.format, [&](auto f) { return f.operand_bytes(w); }), 64) | 1);
}

void make_operand(const Panels& w, const float* x, std::byte* operand) {
  with_format(w.format, [&](auto f) { f.make_operand(w, x, operand); });
}

// Where a tile's results go.
struct Target {
  float* y;
  long stride, columns;
  const float* bias;
};

// For the last panel of a matrix whose outputs do not fill it.
__attribute__((noinline)) void write_partly(const float* tile, long rows, const Target& to) {
  for (long r = 0; r < rows; r++) std::memcpy(to.y + r * to.stride, tile + r * kWidth, 4 * to.columns);
}

template <class Weights, int Rows>
__attribute__((noinline)) void product_tile(const Panels& w, const std::byte* x, long stride,
                                            const std::byte* panel, Prefetcher ahead, const Target& to) {
  TE_UNROLL for (int r = 0; r < Rows; r++) {
    TE_UNROLL for (int at = 0; at < kWidth; at += 16) __builtin_prefetch(to.y + r * to.stride + at, 1);
  }
  Floats sums[Rows][kVectors] = {};
  Weights::add(sums, w, x, stride, panel, ahead);
  if (to.bias) add_tile(sums, to.bias, 0);
  if (to.columns == kWidth) return store_tile(to.y, to.stride, sums);
  float tile[Rows * kWidth];
  store_tile(tile, kWidth, sums);
  write_partly(tile, Rows, to);
}

template <class Weights>
void multiply_as(const Panels& w, const std::byte* operands, long rows, long first, long end, float* y,
                 long y_stride) {
  const long stride = operand_bytes(w), tiles = ceil_div(rows, Weights::kTileRows);
  const long tile_rows = ceil_div(rows, tiles), share = ceil_div(Weights::kTurnBytes, tiles);
  const long turns = w.panel_bytes / Weights::kTurnBytes;
  for (long p = first; p < end; p++, y += kWidth) {
    const std::byte* panel = w.data + p * w.panel_bytes;
    Target to{y, y_stride, lesser(kWidth, w.outputs - p * kWidth), w.bias ? w.bias + p * kWidth : nullptr};
    // Several tiles each fetch a share of the next panel, so memory works while they compute.
    Prefetcher ahead{panel + (tiles == 1 ? streaming_lead(rows) : w.panel_bytes), share};
    for (long r = 0; r < rows; r += tile_rows, ahead.next += share * turns) {
      to.y = y + r * y_stride;
      with_rows<Weights::kTileRows>(lesser(tile_rows, rows - r), [&](auto n) {
        product_tile<Weights, n.value>(w, operands + r * stride, stride, panel, ahead, to);
      });
    }
  }
}

void multiply(const Panels& w, const std::byte* operands, long rows, long first, long end, float* y,
              long y_stride) {
  with_format(w.format,
              [&](auto f) { multiply_as<decltype(f)>(w, operands, rows, first, end, y, y_stride); });
}

}  // namespace
}  // namespace te
