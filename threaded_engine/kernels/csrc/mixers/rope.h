// Rotary position embedding, with mx.fast.rope's parameters.
#pragma once

#include <cmath>

namespace te {

struct Rope {
  long pairs;  // half the rotated dimensions
  bool traditional;
  float scale;

  // Fills `turn` with each pair's cosine, then each pair's sine.
  void angles(const float* periods, long position, float* turn) const {
    for (long i = 0; i < pairs; i++) {
      const float angle = float(position) * scale / periods[i];
      turn[i] = std::cos(angle), turn[pairs + i] = std::sin(angle);
    }
  }

  void rotate(const float* turn, float* x) const {
    traditional ? rotate_pairs<2>(turn, x, x + 1) : rotate_pairs<1>(turn, x, x + pairs);
  }

 private:
  template <int Step> void rotate_pairs(const float* turn, float* first, float* second) const {
    for (long i = 0; i < pairs; i++) {
      const float a = first[i * Step], b = second[i * Step], cos = turn[i], sin = turn[pairs + i];
      first[i * Step] = a * cos - b * sin, second[i * Step] = a * sin + b * cos;
    }
  }
};

}  // namespace te
