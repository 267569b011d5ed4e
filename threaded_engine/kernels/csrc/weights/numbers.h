// Numbers of 16 bits, one at a time.
#pragma once

#include <bit>
#include <cmath>
#include <stdexcept>

#include "base/kernels.h"

namespace te {

inline float from_half(Half h) {
  return std::bit_cast<float>(uint32_t(h & 0x7fff) << 13 | uint32_t(h & 0x8000) << 16) * 0x1p112f;
}

inline float from_bfloat(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

inline Half to_stored_scale(float x) {
  if (!(std::abs(x) * kScaleGain <= 65504)) {
    throw std::domain_error("a weight is too large to quantise, or is not a number");
  }
  const uint32_t bits = std::bit_cast<uint32_t>(x * kScaleGain * 0x1p-112f);
  return Half((((bits & 0x7fffffff) + 0x1000) >> 13) | (bits >> 16 & 0x8000));
}

inline float from_stored_scale(Half h) { return from_half(h) / kScaleGain; }

}  // namespace te
