// Products with floating-point weights. Each format says how to make an operand from a row of
// activations, and how to add one panel's product to a tile, kTurnBytes of weights at a turn.
#pragma once

#include "tile.h"

namespace te {
namespace {

struct FloatOperand {
  static constexpr int kTileRows = kRows;
  // At a turn. A full tile is seldom a panel's only one, so one cache line covers its share of the next.
  template <int Rows> static constexpr long kFetchedBytes = Rows == kRows && kWidth > 16 ? 64 : 4 * kWidth;

  static long operand_bytes(const Panels& w) { return 4 * round_up(w.inputs, 2); }

  static void make_operand(const Panels& w, const float* x, std::byte* operand) {
    std::memcpy(operand, x, 4 * w.inputs);
    if (w.inputs % 2) store(operand + 4 * w.inputs, 0.f);
  }
};

struct F32Weights : FloatOperand {
  static constexpr long kTurnBytes = 4 * kWidth;

  template <int Rows>
  static TE_INLINE void add(Floats (&sums)[Rows][kVectors], const Panels& w, const std::byte* x, long stride,
                            const std::byte* panel, Prefetcher ahead) {
    each_turn<Rows, 1>((const float*)x, stride / 4, w.inputs, [&](const auto& cursor, int index) TE_INLINED {
      Floats weights[kVectors];
      TE_UNROLL for (int v = 0; v < kVectors; v++) weights[v] = load<Floats>(panel + v * sizeof(Floats));
      add_outer(sums, cursor, index, weights);
      panel += kTurnBytes, ahead.advance<kFetchedBytes<Rows>>();
    });
  }
};

struct F16Weights : FloatOperand {
  static constexpr long kTurnBytes = 2 * kWidth;

  template <int Rows>
  static TE_INLINE void add(Floats (&sums)[Rows][kVectors], const Panels& w, const std::byte* x, long stride,
                            const std::byte* panel, Prefetcher ahead) {
    add_halves_product(sums, (const float*)x, stride / 4, (const Half*)panel, kWidth, w.inputs, ahead);
  }
};

struct ExactBF16Weights : FloatOperand {
  static constexpr long kTurnBytes = 4 * kWidth;

  static TE_INLINE Floats odd(const std::byte* words) { return (Floats)(load<Words>(words) & 0xffff0000u); }

  static TE_INLINE Floats even(const std::byte* words) {
#if defined(TE_AVX2)
    // A second load in place of a shift, which would take a multiplier's port and two more registers.
    return odd(words - 2);
#else
    return (Floats)(load<Words>(words) << 16);
#endif
  }

  template <int Rows>
  static TE_INLINE void add(Floats (&sums)[Rows][kVectors], const Panels& w, const std::byte* x, long stride,
                            const std::byte* panel, Prefetcher ahead) {
    each_turn<Rows, 2>((const float*)x, stride / 4, w.inputs, [&](const auto& cursor, int index) TE_INLINED {
      Floats weights[kVectors];
      TE_UNROLL for (int v = 0; v < kVectors; v++) weights[v] = even(panel + v * sizeof(Words));
      add_outer(sums, cursor, index, weights);
      TE_UNROLL for (int v = 0; v < kVectors; v++) weights[v] = odd(panel + v * sizeof(Words));
      add_outer(sums, cursor, index + 1, weights);
      panel += kTurnBytes, ahead.advance<kFetchedBytes<Rows>>();
    });
  }
};

#if defined(TE_AVX512_BF16)

// Rounds the activations to bfloat16 too, for two products a lane in one instruction.
struct BF16Weights {
  static constexpr int kTileRows = kRows;
  static constexpr long kTurnBytes = 4 * kWidth;

  static long operand_bytes(const Panels& w) { return 2 * round_up(w.inputs, kLanes); }

  static void make_operand(const Panels& w, const float* x, std::byte* operand) {
    for (long k = 0; k < w.inputs; k += kLanes) {
      const Floats values = load_some(x + k, w.inputs - k);
      const Words bits =
          (Words)(values == values ? values : splat(__builtin_nanf("")));  // some NaNs round to 0
      store(operand + 2 * k, __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves));
    }
  }

  template <int Rows>
  static TE_INLINE void add(Floats (&sums)[Rows][kVectors], const Panels& w, const std::byte* x, long stride,
                            const std::byte* panel, Prefetcher ahead) {
    for (long k = 0; k < w.inputs; k += 2, panel += kTurnBytes, x += 4) {
      TE_UNROLL for (int r = 0; r < Rows; r++) {
        Words pair = splat_word(load<uint32_t>(x + r * stride));
        TE_UNROLL for (int v = 0; v < kVectors; v++) {
          Words weights = load<Words>(panel + v * sizeof(Words));
          sums[r][v] =
              in_order((Floats)_mm512_dpbf16_ps((__m512)sums[r][v], (__m512bh)weights, (__m512bh)pair));
        }
      }
      ahead.advance<kTurnBytes>();
    }
  }
};

#else
using BF16Weights = ExactBF16Weights;
#endif

}  // namespace
}  // namespace te
