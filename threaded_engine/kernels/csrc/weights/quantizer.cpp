#include "weights/quantizer.h"

#include <algorithm>
#include <cstring>

#include "weights/numbers.h"

namespace te {
namespace {

void round_to_line(const float* weights, int count, Line line, float top, float* codes) {
  const float gain = line.scale > 0 ? 1 / line.scale : 0;
  for (int i = 0; i < count; i++) {
    const float code = (weights[i] - line.offset) * gain + 0.5f;
    const float floored = code > 0 ? code : 0;
    codes[i] = float(int(floored < top ? floored : top));
  }
}

// The least-squares line through (code, weight), or `fallback` if all codes are equal.
Line fit_line(const float* weights, const float* codes, int count, Line fallback) {
  using Quad = float __attribute__((vector_size(16)));
  Quad c{}, cc{}, w{}, cw{};
  for (int i = 0; i < count; i += 4) {
    Quad code, weight;
    std::memcpy(&code, codes + i, sizeof code);
    std::memcpy(&weight, weights + i, sizeof weight);
    c += code, cc += code * code, w += weight, cw += code * weight;
  }
  auto sum = [](Quad x) { return x[0] + x[1] + x[2] + x[3]; };
  const float spread = count * sum(cc) - sum(c) * sum(c);
  if (spread <= 0) return fallback;
  const float scale = (count * sum(cw) - sum(c) * sum(w)) / spread;
  return {scale, (sum(w) - scale * sum(c)) / count};
}

}  // namespace

// Starts from the block's range; at 4 bits, refitting the line to its codes cuts the error further.
Line quantize_block(const float* weights, int count, int bits, uint8_t* result) {
  const float top = float((1 << bits) - 1);
  float low = weights[0], high = low, codes[kLargestBlock];
  int broken = 0;
  for (int i = 1; i < count; i++) low = std::min(low, weights[i]), high = std::max(high, weights[i]);
  for (int i = 0; i < count; i++) broken |= weights[i] != weights[i];
  if (broken) throw std::domain_error("a weight is not a number");
  Line line{(high - low) / top, low};
  for (int round = 0; round < (bits == 4 ? 3 : 0); round++) {
    round_to_line(weights, count, line, top, codes);
    line = fit_line(weights, codes, count, line);
  }
  line = {from_stored_scale(to_stored_scale(line.scale)), from_stored_scale(to_stored_scale(line.offset))};
  round_to_line(weights, count, line, top, codes);
  for (int i = 0; i < count; i++) result[i] = uint8_t(codes[i]);
  return line;
}

}  // namespace te
