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
};

class Matrix {
 public:
  static Matrix dense(Pool&, Arena&, long outputs, long inputs, Numbers weights);
  // From MLX's affine format: codes packed into words, and a scale and an offset per group.
  static Matrix affine(Pool&, Arena&, long outputs, long inputs, int bits, int group, const uint32_t* codes,
                       Numbers scales, Numbers offsets);
  // From MLX's mxfp4: codes packed into words, and an exponent per 32 inputs.
  static Matrix mxfp4(Pool&, Arena&, long outputs, long inputs, const uint32_t* codes,
                      const uint8_t* exponents);
  static Matrix quantize(Pool&, Arena&, long outputs, long inputs, int bits, Numbers weights);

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
  Matrix(Arena&, Format, int block, long outputs, long inputs);
  template <class Fill> void fill_rows(Pool&, const Fill&);
  template <class T> T* cell(long output, long row) const;
  std::byte* block_at(long output, long index) const;
  template <class T> T* line_at(long output, long index) const;
  void write_codes(long output, long index, const uint8_t* codes);
  void write_block(long output, long index, const uint8_t* codes, float scale, float offset);
  int bits() const { return panels_.format == Format::Q8 ? 8 : 4; }
  long block_words() const { return panels_.block * bits() / 32; }

  Panels panels_;
  std::shared_ptr<std::byte> storage_;
  std::shared_ptr<std::vector<float>> bias_;
};

}  // namespace te
