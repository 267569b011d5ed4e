// A whole step of a model as one operation: no Python and no arrays between layers.
#pragma once

#include "decoder/mtp_head.h"

namespace te {

class Decoder {
 public:
  Decoder(Layers, std::optional<MtpHead>);

  const Layout& layout() const { return layout_; }
  bool has_head() const { return head_.has_value(); }
  size_t depth() const { return layers_.residuals.size(); }

  // Takes each token's `hidden` state through a stretch. The last stretch writes the normed state of each
  // wanted token, and any other what the next one takes.
  void run(Pool&, const Step&, Stretch, const float* hidden, const float* embeddings, const float* side,
           float* results) const;
  // The normed states from the head alone, given the hidden state that comes before each token.
  void guess(Pool&, const Step&, const float* embeddings, const float* previous, float* results) const;

 private:
  Layers layers_;
  std::optional<MtpHead> head_;
  Layout layout_;
};

}  // namespace te
