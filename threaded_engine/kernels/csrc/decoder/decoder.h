// A whole step of a model as one operation: no Python and no arrays between layers.
#pragma once

#include "decoder/mtp_head.h"

namespace te {

class Decoder {
 public:
  Decoder(Layers, std::optional<MtpHead>);

  const Layout& layout() const { return layout_; }
  bool has_head() const { return head_.has_value(); }

  // Writes the normed last hidden state of each wanted token.
  void run(Pool&, const Step&, const float* embeddings, const float* side, float* results) const;
  // The same from the head alone, given the hidden state that comes before each token.
  void guess(Pool&, const Step&, const float* embeddings, const float* previous, float* results) const;

 private:
  Layers layers_;
  std::optional<MtpHead> head_;
  Layout layout_;
};

}  // namespace te
