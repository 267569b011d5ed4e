// Chooses the codes of a block of weights.
#pragma once

#include <cstdint>

namespace te {

constexpr int kLargestBlock = 64;

struct Line {
  float scale, offset;
};

Line quantize_block(const float* weights, int count, int bits, uint8_t* result);

}  // namespace te
