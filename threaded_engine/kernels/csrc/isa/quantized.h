// Products with affine 4- and 8-bit weights (scale * code + offset), on integer dot products.
// Activations are quantised per row and block, so a row still does not depend on its neighbours.
#pragma once

#include "tile.h"

namespace te {
namespace {

// A way to multiply integers. It yields sum((code - kCentre) * activation) for each block.
struct ShortDot {
  using Code = int16_t;
  static constexpr int kCentre = 0;
  static constexpr uint32_t kFlip = 0;
  static constexpr bool kStarts = false;  // whether a block's sums begin at start(), and not at zero
  static TE_INLINE Ints add(Ints sum, Words codes, Words x) { return dot_shorts(sum, codes, x); }
  static TE_INLINE Ints finish(Ints sum) { return sum; }
};

#if defined(TE_AVX512_BF16)

struct ByteDot : ShortDot {
  using Code = int8_t;
  static TE_INLINE Ints add(Ints sum, Words codes, Words x) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
  }
};
using Q8Dot = ByteDot;
using Q4Dot = ByteDot;

#elif defined(TE_AVX512) || defined(TE_AVX2)

// Sums a whole block in two 16-bit lanes. They may wrap on the way, but they start at -8 * sum(x),
// and 32 products of a centred code and an activation always fit.
struct NibbleDot {
  using Code = int8_t;
  static constexpr int kCentre = 8;
  static constexpr bool kStarts = true;
  static constexpr uint32_t kFlip = 0;

  static TE_INLINE uint32_t start(const Code* x, int block) {
    int low = 0, high = 0;
    for (int k = 0; k < block; k++) {
      low += k & 2 ? 0 : x[k];
      high += k & 2 ? x[k] : 0;
    }
    return uint16_t(-kCentre * low) | uint32_t(-kCentre * high) << 16;
  }

  static TE_INLINE Ints add(Ints sum, Words codes, Words x) {
#if defined(TE_AVX512)
    return (Ints)((Shorts)sum + (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x));
#else
    return (Ints)((Shorts)sum + (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x));
#endif
  }

  static TE_INLINE Ints finish(Ints sum) { return dot_shorts(Ints{}, (Words)sum, splat_word(0x10001)); }
};
using Q8Dot = ShortDot;  // the byte instruction would saturate
using Q4Dot = NibbleDot;

#elif defined(TE_DOTPROD)

template <int Centre> struct SignedByteDot : ShortDot {
  using Code = int8_t;
  static constexpr int kCentre = Centre;
  static constexpr uint32_t kFlip = Centre * 0x01010101u;
  static TE_INLINE Ints add(Ints sum, Words codes, Words x) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)x);
  }
};
using Q8Dot = SignedByteDot<128>;
using Q4Dot = SignedByteDot<0>;

#else
using Q8Dot = ShortDot;
using Q4Dot = ShortDot;
#endif

// How a block's codes become weights: scale * spell(code) + offset.
struct Affine {
  static constexpr long kLineBytes = 4 * kWidth;
  template <class Code> static TE_INLINE Words spell(Words codes) { return codes; }
  static TE_INLINE Floats scales(const std::byte* line, int v) {
    return load_halves(line + v * sizeof(Halves));
  }
  static TE_INLINE Floats offsets(const std::byte* line, int v) { return scales(line, kVectors + v); }
};

// kFp4Values, raised to be unsigned.
struct Fp4 {
  static constexpr long kLineBytes = kWidth;
  static constexpr uint8_t kRaised[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  template <class Code> static TE_INLINE Words spell(Words codes) {
    return look_up(codes, kRaised) & (sizeof(Code) == 1 ? ~0u : 0xff00ffu);
  }
  static TE_INLINE Floats scales(const std::byte* line, int v) {
    return (Floats)(load_bytes(line + v * kLanes) << 23) * (kScaleGain / 2);
  }
  static TE_INLINE Floats offsets(const std::byte* line, int v) { return scales(line, v) * -12; }
};

template <int Bits, class Dot, class Line = Affine> struct QuantizedWeights {
  using Code = typename Dot::Code;
  static constexpr int kTileRows = kQuantRows;
  static constexpr long kTurnBytes = 4 * kWidth;
  static constexpr int kFields = 8 * sizeof(Code) / Bits;
  static constexpr uint32_t kFieldMask = ((1u << Bits) - 1) * (sizeof(Code) == 1 ? 0x01010101u : 0x10001u);
  // 8-bit activations would lose more than 8-bit weights do, so there they go in two planes of
  // bytes: 128 * high + low.
  static constexpr int kPlanes = Bits == 8 && sizeof(Code) == 1 ? 2 : 1;
  static constexpr long kInputBytes = kPlanes * sizeof(Code);
  static constexpr float kLargest = kPlanes == 2 ? 127 * 128 : sizeof(Code) == 1 ? 127 : 32767;
  static constexpr CodeLayout kLayout{4 / sizeof(Code), Dot::kFlip};

  // Follows each block's codes in an operand.
  struct Footer {
    float scale, sum;
    uint32_t start;
  };

  // Only bytes come in blocks of 16, which GGUF's Q6_K has.
  template <class Body> static TE_INLINE void with_block(const Panels& w, Body body) {
    if (w.block == 64) return body(Count<64>{});
    if constexpr (Bits == 8) {
      if (w.block == 16) return body(Count<16>{});
    }
    body(Count<32>{});
  }

  static long operand_bytes(const Panels& w) {
    return w.inputs / w.block * (w.block * kInputBytes + sizeof(Footer));
  }

  template <int Block> static TE_INLINE void quantize_block(const float* x, std::byte* to) {
    // Compared as integers, a NaN is the largest, and so reaches the result through the scale.
    Ints peaks = (Ints)splat(1e-30f), sums{};
    for (int k = 0; k < Block; k += kLanes) peaks = greater(peaks, load<Ints>(x + k) & 0x7fffffff);
    const float peak = __builtin_bit_cast(float, max_lane(peaks)), gain = kLargest / peak;
    int32_t wide[Block];
    for (int k = 0; k < Block; k += kLanes) {
      const Ints rounded = nearest(load<Floats>(x + k) * gain);
      store(wide + k, rounded), sums += rounded;
    }
    Code codes[kPlanes * Block];
    for (int k = 0; k < Block; k++) {
      codes[k] = Code(kPlanes == 2 ? (wide[k] + 64) >> 7 : wide[k]);
      if constexpr (kPlanes == 2) codes[Block + k] = Code(wide[k] - 128 * codes[k]);
    }
    std::memcpy(to, codes, sizeof codes);
    // The offsets multiply the sum of the rounded activations, or their errors would not cancel.
    float scale = peak * (1 / (kLargest * kScaleGain));
    Footer footer{scale, scale * sum_lanes(sums), 0};
    if constexpr (Dot::kStarts) footer.start = Dot::start(codes, Block);
    store(to + sizeof codes, footer);
  }

  static void make_operand(const Panels& w, const float* x, std::byte* operand) {
    for (long k = 0; k < w.inputs; k += w.block, operand += w.block * kInputBytes + sizeof(Footer)) {
      with_block(
          w, [&](auto block) __attribute__((always_inline)) { quantize_block<block.value>(x + k, operand); });
    }
  }

  template <int Rows>
  static TE_INLINE void add_words(Ints (&dots)[Rows][kVectors], const std::byte* x, long stride,
                                  const std::byte* words) {
    TE_UNROLL for (int field = 0; field < kFields; field++) {
      Words codes[kVectors];
      TE_UNROLL for (int v = 0; v < kVectors; v++) {
        Words word = load<Words>(words + v * sizeof(Words));
        // The upper byte of a 16-bit lane needs no mask.
        codes[v] =
            Bits * field == 8 && Bits == 8 ? (Words)((Shorts)word >> 8) : word >> (Bits * field) & kFieldMask;
        codes[v] = Line::template spell<Code>(codes[v]);
      }
      TE_UNROLL for (int r = 0; r < Rows; r++) {
        Words inputs = splat_word(load<uint32_t>(x + r * stride + 4 * field));
        TE_UNROLL for (int v = 0; v < kVectors; v++) {
          dots[r][v] = in_order(Dot::add(dots[r][v], codes[v], inputs));
        }
      }
    }
  }

  template <int Block, int Rows>
  static TE_INLINE void add_block(Floats (&sums)[Rows][kVectors], const std::byte*& x, long stride,
                                  const std::byte*& panel, Prefetcher& ahead) {
    auto field = [&](int r, size_t offset) { return x + r * stride + offset; };
    Ints dots[Rows][kVectors] = {};
    if constexpr (Dot::kStarts) {
      TE_UNROLL for (int r = 0; r < Rows; r++) {
        Words start = splat_word(load<uint32_t>(field(r, Block * kInputBytes + offsetof(Footer, start))));
        TE_UNROLL for (int v = 0; v < kVectors; v++) dots[r][v] = (Ints)start;
      }
    }
    constexpr int kTurns = Block * Bits / 32;
    TE_UNROLL for (int turn = 0; turn < kTurns; turn++, x += 4 * kFields) {
      add_words(dots, x, stride, panel + turn * kTurnBytes);
      ahead.advance<kTurnBytes>();
    }
    if constexpr (kPlanes == 2) {
      TE_UNROLL for (int r = 0; r < Rows; r++) {
        TE_UNROLL for (int v = 0; v < kVectors; v++) dots[r][v] *= 128;
      }
      asm("" : "+r"(panel));  // load the codes again: there are too many to keep in registers
      TE_UNROLL for (int turn = 0; turn < kTurns; turn++, x += 4 * kFields) {
        add_words(dots, x, stride, panel + turn * kTurnBytes);
      }
    }
    panel += kTurns * kTurnBytes;
    TE_UNROLL for (int v = 0; v < kVectors; v++) {
      Floats scales = Line::scales(panel, v), offsets = Line::offsets(panel, v);
      if constexpr (Dot::kCentre != 0) offsets = fma(splat(Dot::kCentre), scales, offsets);
      TE_UNROLL for (int r = 0; r < Rows; r++) {
        Floats scale = scales * load<float>(field(r, offsetof(Footer, scale)));
        Floats sum = fma(splat(load<float>(field(r, offsetof(Footer, sum)))), offsets, sums[r][v]);
        sums[r][v] = fma(to_floats(Dot::finish(dots[r][v])), scale, sum);
      }
    }
    ahead.advance<Line::kLineBytes, kTurnBytes>();
    x += sizeof(Footer), panel += Line::kLineBytes;
  }

  template <int Rows>
  static TE_INLINE void add(Floats (&sums)[Rows][kVectors], const Panels& w, const std::byte* x, long stride,
                            const std::byte* panel, Prefetcher ahead) {
    const std::byte* end = panel + w.panel_bytes;
    with_block(w, [&](auto block) __attribute__((always_inline)) {
      while (panel < end) add_block<block.value>(sums, x, stride, panel, ahead);
    });
  }
};

using Q8Weights = QuantizedWeights<8, Q8Dot>;
using Q4Weights = QuantizedWeights<4, Q4Dot>;
using Fp4Weights = QuantizedWeights<4, Q4Dot, Fp4>;

}  // namespace
}  // namespace te
