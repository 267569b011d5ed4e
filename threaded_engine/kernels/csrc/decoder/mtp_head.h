// A head for multi-token prediction. From a token and the hidden state before it, it foresees the next.
//
// Its keys and values, and the last hidden state, are part of the sequence's state like those of any
// layer. What it keeps at a position depends on no later token.
#pragma once

#include "decoder/convolution.h"
#include "decoder/layers.h"

namespace te {

struct MtpHead {
  Norm embedding_norm, hidden_norm;
  Matrix join;
  Layers layers;

  // Set by `place`. It gives each position the hidden state of the one before.
  Convolution delay = {};

  void place(Layout&);
  // Writes its share of the state, given a pass that has been through the model with all its rows.
  void record(const Pass& model, const float* embeddings) const;
  // The pass holds embeddings, and is left as Layers::run leaves it.
  void run(Pass&, const std::function<const float*(long row)>& previous) const;
};

}  // namespace te
