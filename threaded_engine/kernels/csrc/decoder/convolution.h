// Causal convolutions, with which every recurrent block begins.
#pragma once

#include "decoder/block.h"

namespace te {

// The tokens that a recurrent block goes through in a step, here called moments: for each sequence,
// those that it replays from its log, and then its rows.
struct Timeline {
  struct Run {
    float* recurrent;   // the sequence's whole recurrent state
    long first, count;  // of its moments
    long settled;       // the state is to be left as of this many of them
  };

  std::vector<Run> runs;
  std::vector<const float*> inputs;  // by moment
  std::vector<long> moments;         // by row
};

struct Convolution {
  std::vector<float> weights;  // a row of channels per tap
  std::vector<float> bias;     // or empty
  long taps;
  bool silu;

  // Set by `place`.
  long logged = 0, log_at = 0, history_at = 0;

  long channels() const { return weights.size() / taps; }
  // An input is the channels, and then `extra` floats that a replay needs as well.
  void place(Layout&, long extra);
  // Also logs the inputs of the tentative rows.
  Timeline timeline(const Pass&, const float* inputs, long stride) const;
  // Writes a row of channels per moment.
  void run(Pool&, const Timeline&, float* results) const;
};

// LFM2's mixer: with (b, c, v) = input(x), y = output(c * convolution(b * v))
struct ShortConvolution {
  Matrix input, output;
  Convolution convolution;

  void place(Layout&);
  void run(Pass&, const float* x, float* y) const;
};

}  // namespace te
