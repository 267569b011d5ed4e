// A whole step of a Llama-shaped decoder as one operation: no Python and no arrays between layers.
// It calls the same kernels in the same order as the general path, and so gives the same bits.
#pragma once

#include <optional>

#include "mixers/attention.h"
#include "decoder/paged_cache.h"
#include "weights/products.h"
#include "mixers/rope.h"

namespace te {

struct Norm {
  std::vector<float> weight;
  float eps;

  float* apply(const float* x, float* y) const {
    kernels().rms_norm(x, weight.data(), eps, weight.size(), y);
    return y;
  }
};

struct Layer {
  Norm attention_norm, mlp_norm;
  std::optional<Norm> query_norm, key_norm;
  Matrix query, key, value, output, gate, up, down;
};

// One sequence's share of a step.
struct Segment {
  std::vector<Half*> pages;
  long position, tokens;
  long wanted;  // logits are made for this many of its last tokens
};

class Decoder {
 public:
  Decoder(std::vector<Layer>, Norm final_norm, Matrix head, Heads, Rope, std::vector<float> periods);

  size_t page_bytes() const { return layers_.size() * layer_halves() * sizeof(Half); }
  long hidden_size() const { return head_.inputs(); }
  long vocab_size() const { return head_.outputs(); }

  void step(Pool&, const std::vector<Segment>&, const float* embeddings, float* logits) const;

 private:
  struct Pass;
  long layer_halves() const { return heads_.key_heads * heads_.head_halves(); }

  std::vector<Layer> layers_;
  Norm final_norm_;
  Matrix head_;
  Heads heads_;
  Rope rope_;
  std::vector<float> periods_;
  long widest_mlp_ = 0;
};

}  // namespace te
