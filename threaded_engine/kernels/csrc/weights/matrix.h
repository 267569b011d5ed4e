// A weight matrix, packed for this CPU's product.
#pragma once

#include <vector>

#include "base/pool.h"

namespace te {

// Row-major numbers in one of the floating-point formats.
struct Numbers {
  Format format;
  const void* data;

  float operator[](long index) const;
  void read(long first, long count, float* to) const;
};

// Adds some rows to each column's sum of squares, and to its largest square.
void survey(Numbers weights, long rows, long inputs, float* sums, float* peaks);

// Row-major codes: a byte each or, if `paired`, two to a byte with the first in its low half.
struct Codes {
  const uint8_t* bytes;
  bool paired;
};

class Matrix {
 public:
  // All zeros, and not resident until it is filled.
  Matrix(Arena&, Format, int block, long outputs, long inputs);

  // Each writes every output, on the calling thread. Several threads may each fill a slice.
  // Quantises, if the format is quantised: with an `importance` per input by a search, else by rounding.
  void fill(Numbers weights, const float* importance = nullptr);
  void fill_affine(Codes, int group, Numbers scales, Numbers offsets);
  void fill_mxfp4(Codes, const uint8_t* exponents);

  void set_bias(Numbers bias);
  // Some of the outputs, in the same memory. `first` must begin a panel.
  Matrix slice(long first, long count) const;
  // The same weights, for products that must not round their activations to bfloat16.
  Matrix exact() const;
  // One output's weights, as an embedding reads them.
  void read_row(long output, float* to) const;

  const Panels& panels() const { return panels_; }
  long outputs() const { return panels_.outputs; }
  long inputs() const { return panels_.inputs; }
  long panel_count() const { return ceil_div(outputs(), kernels().width); }
  long bytes() const { return panel_count() * panels_.panel_bytes; }
  bool maps(long from, long to) const { return inputs() == from && outputs() == to; }
  bool shares_operands_with(const Matrix& other) const;

 private:
  void copy_row(long output, Numbers weights);
  void quantize_panel(long first, Numbers weights, const float* importance);
  template <class T> T* cell(long output, long row) const;
  std::byte* block_at(long output, long index) const;
  template <class T> T* line_at(long output, long index) const;
  void write_codes(long output, long index, const uint8_t* codes);
  void write_block(long output, long index, const uint8_t* codes, float scale, float offset);
  bool is_affine() const { return panels_.format == Format::Q8 || panels_.format == Format::Q4; }
  int bits() const { return panels_.format == Format::Q8 ? 8 : 4; }
  long block_words() const { return panels_.block * bits() / 32; }

  Panels panels_;
  std::shared_ptr<std::byte> storage_;
  std::shared_ptr<std::vector<float>> bias_;
};

}  // namespace te
