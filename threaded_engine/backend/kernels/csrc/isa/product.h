// The matrix product over a range of panels, for every weight format.
#pragma once

#include "dense.h"
#include "quantized.h"

namespace te {
namespace {

constexpr long kStreamingLead = 2048;

template <class Body> TE_INLINE auto with_format(Format format, Body body) {
  switch (format) {
    case Format::F32: return body(F32Weights{});
    case Format::F16: return body(F16Weights{});
    case Format::BF16: return body(BF16Weights{});
    case Format::Q8: return body(Q8Weights{});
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

template <class Weights, int Rows>
__attribute__((noinline)) void product_tile(const Panels& w, const std::byte* x, long stride,
                                            const std::byte* panel, Prefetcher ahead, float* result) {
  Floats sums[Rows][kVectors] = {};
  Weights::add(sums, w, x, stride, panel, ahead);
  store_tile(result, kWidth, sums);
}

TE_INLINE void write_tile(const float* tile, long rows, long columns, const float* bias, float* y,
                          long y_stride, bool add) {
  for (long r = 0; r < rows; r++, tile += kWidth, y += y_stride) {
    for (long c = 0; c < columns; c += kLanes) {
      Floats value = load<Floats>(tile + c);
      if (bias) value += load<Floats>(bias + c);
      if (add) value += load_some(y + c, columns - c);
      store_some(y + c, columns - c, value);
    }
  }
}

template <class Weights>
void multiply_as(const Panels& w, const std::byte* operands, long rows, long first, long end, float* y,
                 long y_stride, bool add) {
  const long stride = operand_bytes(w), tiles = ceil_div(rows, Weights::kTileRows);
  const long tile_rows = ceil_div(rows, tiles), share = ceil_div(Weights::kTurnBytes, tiles);
  const long turns = w.panel_bytes / Weights::kTurnBytes;
  alignas(64) float result[Weights::kTileRows * kWidth];
  for (long p = first; p < end; p++, y += kWidth) {
    const std::byte* panel = w.data + p * w.panel_bytes;
    const long columns = lesser(kWidth, w.outputs - p * kWidth);
    // Several tiles each fetch a share of the next panel, so memory works while they compute.
    Prefetcher ahead{panel + (tiles == 1 ? kStreamingLead : w.panel_bytes), share};
    for (long r = 0; r < rows; r += tile_rows, ahead.next += share * turns) {
      const long count = lesser(tile_rows, rows - r);
      with_rows<Weights::kTileRows>(count, [&](auto n) {
        product_tile<Weights, n.value>(w, operands + r * stride, stride, panel, ahead, result);
      });
      write_tile(result, count, columns, w.bias ? w.bias + p * kWidth : nullptr, y + r * y_stride, y_stride,
                 add);
    }
  }
}

void multiply(const Panels& w, const std::byte* operands, long rows, long first, long end, float* y,
              long y_stride, bool add) {
  with_format(w.format,
              [&](auto f) { multiply_as<decltype(f)>(w, operands, rows, first, end, y, y_stride, add); });
}

}  // namespace
}  // namespace te
