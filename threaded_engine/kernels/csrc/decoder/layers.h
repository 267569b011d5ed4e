// Blocks put together into the layers of a model.
#pragma once

#include "decoder/block.h"

namespace te {

// y = after(block(before(x)))
struct Normed {
  std::optional<Norm> before;
  Block block;
  std::optional<Norm> after;

  void place(Layout&);
  void run(Pass&, const float* x, float* y) const;
};

// y = first(x) + second(x)
struct Sum {
  Block first, second;

  void place(Layout&);
  void run(Pass&, const float* x, float* y) const;
};

// hidden = (hidden + block(hidden) * gain) * scale
struct Residual {
  Block block;
  float gain, scale;
};

// Some adjacent residuals.
struct Stretch {
  size_t first, end;
};

struct Layers {
  std::vector<Residual> residuals;
  Norm final_norm;

  // Set by `place`.
  size_t writing = 0;  // the residuals after this many leave the state alone
  long writers = 0;    // of the layout, up to there

  void place(Layout&);
  // Leaves the hidden states in the pass, which keeps only its wanted rows once the state is written.
  // The last residual is followed by the norm.
  void run(Pass&, Stretch) const;
};

}  // namespace te
