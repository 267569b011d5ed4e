// A whole step of a model as one operation: no Python and no arrays between layers.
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

class Decoder {
 public:
  Decoder(std::vector<Residual>, Norm final_norm);

  const Layout& layout() const { return layout_; }

  // Writes the normed last hidden state of each wanted token.
  void run(Pool&, const Step&, const float* embeddings, const float* side, float* results) const;

 private:
  std::vector<Residual> residuals_;
  Norm final_norm_;
  Layout layout_;
  size_t writing_ = 0;  // the residuals after this many leave the state alone
};

}  // namespace te
