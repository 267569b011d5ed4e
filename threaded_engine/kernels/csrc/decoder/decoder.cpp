#include "decoder/decoder.h"

#include <cstring>

namespace te {
namespace {

void make_copies(Pool& pool, const Segment& segment) {
  constexpr long kPiece = 2 << 20;
  for (const Segment::Copy& copy : segment.copies) {
    const long size = copy.from->size();
    pool.run(ceil_div(size, kPiece), [&](long index, Scratch&) {
      const long at = index * kPiece;
      std::memcpy(copy.to->data() + at, copy.from->data() + at, std::min(kPiece, size - at));
    });
  }
}

void apply(const Pass& pass, const Norm& norm, const float* x, float* y) {
  pass.each_row(norm.size(), [&](long r) { norm.apply(x + r * norm.size(), y + r * norm.size()); });
}

}  // namespace

void Normed::place(Layout& layout) {
  require(fits(before, layout.hidden) && fits(after, layout.hidden), "a norm does not fit the hidden state");
  block.place(layout);
}

void Normed::run(Pass& pass, const float* x, float* y) const {
  const Buffer normed(pass.pool, pass.count() * pass.layout.hidden);
  if (before) apply(pass, *before, x, normed);
  block.run(pass, before ? normed : x, y);
  if (after) apply(pass, *after, y, y);
}

void Sum::place(Layout& layout) {
  const long writers = layout.writers;
  first.place(layout), second.place(layout);
  require(layout.writers == writers, "blocks that keep a state cannot run side by side");
}

void Sum::run(Pass& pass, const float* x, float* y) const {
  const long size = pass.layout.hidden;
  const Buffer other(pass.pool, pass.count() * size);
  first.run(pass, x, y), second.run(pass, x, other);
  pass.each_row(size, [&](long r) { add_scaled(other + r * size, 1, size, y + r * size); });
}

Decoder::Decoder(std::vector<Residual> residuals, Norm final_norm)
    : residuals_(std::move(residuals)), final_norm_(std::move(final_norm)), layout_{final_norm_.size()} {
  for (size_t index = 0; index < residuals_.size(); index++) {
    const long writers = layout_.writers;
    residuals_[index].block.place(layout_);
    if (layout_.writers > writers) writing_ = index + 1;
  }
  require(writing_ > 0, "a decoder needs a block that mixes positions");
}

void Decoder::run(Pool& pool, const Step& step, const float* embeddings, const float* side,
                  float* results) const {
  for (const Segment& segment : step.segments) make_copies(pool, segment);
  Pass pass(layout_, pool, step, embeddings, side);
  const long size = layout_.hidden;
  const Buffer change(pool, pass.count() * size);
  for (size_t index = 0; index < residuals_.size() && pass.count(); index++) {
    const Residual& residual = residuals_[index];
    residual.block.run(pass, pass.hidden, change);
    pass.each_row(size, [&](long r) {
      float* hidden = pass.hidden + r * size;
      add_scaled(change + r * size, residual.gain, size, hidden);
      if (const float scale = residual.scale; scale != 1)
        std::for_each_n(hidden, size, [=](float& x) { x *= scale; });
    });
    if (index + 1 == writing_) pass.keep_wanted_rows();
  }
  apply(pass, final_norm_, pass.hidden, results);
}

}  // namespace te
