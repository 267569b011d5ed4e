#include "weights/matrix.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "base/require.h"
#include "weights/numbers.h"
#include "weights/quantizer.h"

namespace te {
namespace {

long bytes_per_panel(Format format, int block, long inputs) {
  const long width = kernels().width;
  switch (format) {
    case Format::F32: return 4 * width * inputs;
    case Format::F16: return 2 * width * inputs;
    case Format::BF16: return 2 * width * round_up(inputs, 2);
    case Format::Q8: return inputs / block * width * (block + 4);
    case Format::MXFP4: return inputs / block * width * (block / 2 + 1);
    default: return inputs / block * width * (block / 2 + 4);
  }
}

Format quantized_format(int bits, int group, long inputs) {
  if ((bits != 4 && bits != 8) || (group != 32 && group % kLargestBlock) || group <= 0 || inputs % group) {
    throw std::invalid_argument("the kernels take 4 or 8 bits, in whole groups of 32, 64 or 128");
  }
  return bits == 8 ? Format::Q8 : Format::Q4;
}

// Where each of a word's inputs sits within it: see CodeLayout.
struct CodePlaces {
  int count, shifts[8];
  uint32_t flip;

  explicit CodePlaces(int bits) : count(32 / bits) {
    const CodeLayout layout = bits == 8 ? kernels().q8 : kernels().q4;
    for (int i = 0; i < count; i++)
      shifts[i] = i % layout.lanes * (32 / layout.lanes) + i / layout.lanes * bits;
    flip = layout.flip;
  }

  static const CodePlaces& of(int bits) {
    static const CodePlaces bytes(8), nibbles(4);
    return bits == 8 ? bytes : nibbles;
  }
};

void unpack_nibbles(const uint8_t* bytes, int count, uint8_t* codes) {
  for (int i = 0; i < count / 2; i++) codes[2 * i] = bytes[i] & 15, codes[2 * i + 1] = bytes[i] >> 4;
}

}  // namespace

float Numbers::operator[](long index) const {
  if (format == Format::F32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return format == Format::BF16 ? from_bfloat(bits) : from_half(bits);
}

Matrix::Matrix(Arena& arena, Format format, int block, long outputs, long inputs)
    : panels_{format, block, outputs, inputs, bytes_per_panel(format, block, inputs), nullptr, nullptr} {
  if (outputs <= 0 || inputs <= 0) throw std::invalid_argument("a matrix must not be empty");
  storage_ = arena.allocate(bytes());
  panels_.data = storage_.get();
}

// The place of `output` in a panel's row number `row`, where rows are made of T.
template <class T> T* Matrix::cell(long output, long row) const {
  const long width = kernels().width;
  return reinterpret_cast<T*>(panels_.data + output / width * panels_.panel_bytes) + row * width +
         output % width;
}

template <class Fill> void Matrix::fill_rows(Pool& pool, const Fill& fill) {
  const long width = kernels().width;
  pool.run(panel_count(), [&](long panel, Scratch&) {
    for (long n = panel * width; n < std::min(outputs(), (panel + 1) * width); n++) fill(n);
  });
}

// Where a quantised block of the output's panel begins: rows of codes, then its line.
std::byte* Matrix::block_at(long output, long index) const {
  return panels_.data + output / kernels().width * panels_.panel_bytes +
         index * bytes_per_panel(panels_.format, panels_.block, panels_.block);
}

void Matrix::write_codes(long output, long index, const uint8_t* codes) {
  const CodePlaces& places = CodePlaces::of(bits());
  const long width = kernels().width;
  uint32_t* words = reinterpret_cast<uint32_t*>(block_at(output, index)) + output % width;
  for (long row = 0; row < block_words(); row++) {
    uint32_t word = 0;
    for (int i = 0; i < places.count; i++) word |= uint32_t(*codes++) << places.shifts[i];
    words[row * width] = word ^ places.flip;
  }
}

// The place of `output` in the line of a block: its scale or its exponent.
template <class T> T* Matrix::line_at(long output, long index) const {
  const long width = kernels().width;
  return reinterpret_cast<T*>(block_at(output, index) + 4 * width * block_words()) + output % width;
}

void Matrix::write_block(long output, long index, const uint8_t* codes, float scale, float offset) {
  write_codes(output, index, codes);
  Half* line = line_at<Half>(output, index);
  line[0] = to_stored_scale(scale);
  line[kernels().width] = to_stored_scale(offset);
}

Matrix Matrix::dense(Pool& pool, Arena& arena, long outputs, long inputs, Numbers weights) {
  Matrix matrix(arena, weights.format, 0, outputs, inputs);
  const long width = kernels().width;
  matrix.fill_rows(pool, [&](long n) {
    if (weights.format == Format::F32) {
      float* to = matrix.cell<float>(n, 0);
      for (long k = 0; k < inputs; k++) to[k * width] = weights[n * inputs + k];
      return;
    }
    const uint16_t* from = static_cast<const uint16_t*>(weights.data) + n * inputs;
    if (weights.format == Format::F16) {
      Half* to = matrix.cell<Half>(n, 0);
      for (long k = 0; k < inputs; k++) to[k * width] = from[k];
      return;
    }
    uint32_t* to = matrix.cell<uint32_t>(n, 0);
    for (long k = 0; k + 1 < inputs; k += 2, to += width) *to = from[k] | uint32_t(from[k + 1]) << 16;
    if (inputs % 2) *to = from[inputs - 1];
  });
  return matrix;
}

Matrix Matrix::affine(Pool& pool, Arena& arena, long outputs, long inputs, int bits, int group,
                      const uint32_t* codes, Numbers scales, Numbers offsets) {
  const int block = std::min(group, kLargestBlock);
  Matrix matrix(arena, quantized_format(bits, group, inputs), block, outputs, inputs);
  matrix.fill_rows(pool, [&](long n) {
    uint8_t unpacked[kLargestBlock];
    for (long k = 0; k < inputs; k += block) {
      const long at = n * inputs + k;
      const uint8_t* bytes = reinterpret_cast<const uint8_t*>(codes) + at * bits / 8;
      if (bits == 4) unpack_nibbles(bytes, block, unpacked);
      matrix.write_block(n, k / block, bits == 4 ? unpacked : bytes, scales[at / group], offsets[at / group]);
    }
  });
  return matrix;
}

Matrix Matrix::mxfp4(Pool& pool, Arena& arena, long outputs, long inputs, const uint32_t* codes,
                     const uint8_t* exponents) {
  constexpr int kBlock = 32;
  Matrix matrix(arena, Format::MXFP4, kBlock, outputs, inputs);
  matrix.fill_rows(pool, [&](long n) {
    uint8_t unpacked[kBlock];
    for (long index = 0; index < inputs / kBlock; index++) {
      const long at = n * (inputs / kBlock) + index;
      unpack_nibbles(reinterpret_cast<const uint8_t*>(codes) + at * kBlock / 2, kBlock, unpacked);
      matrix.write_codes(n, index, unpacked);
      *matrix.line_at<uint8_t>(n, index) = exponents[at];
    }
  });
  return matrix;
}

Matrix Matrix::quantize(Pool& pool, Arena& arena, long outputs, long inputs, int bits, Numbers weights) {
  const int block = inputs % kLargestBlock ? 32 : kLargestBlock;
  Matrix matrix(arena, quantized_format(bits, block, inputs), block, outputs, inputs);
  matrix.fill_rows(pool, [&](long n) {
    float values[kLargestBlock];
    uint8_t codes[kLargestBlock];
    for (long k = 0; k < inputs; k += block) {
      for (int i = 0; i < block; i++) values[i] = weights[n * inputs + k + i];
      const Line line = quantize_block(values, block, bits, codes);
      matrix.write_block(n, k / block, codes, line.scale, line.offset);
    }
  });
  return matrix;
}

void Matrix::set_bias(Numbers bias) {
  bias_ = std::make_shared<std::vector<float>>(panel_count() * kernels().width);
  for (long n = 0; n < outputs(); n++) (*bias_)[n] = bias[n];
  panels_.bias = bias_->data();
}

Matrix Matrix::slice(long first, long count) const {
  require(first >= 0 && count > 0 && first + count <= outputs() && first % kernels().width == 0,
          "a matrix can be cut only between its panels");
  Matrix part = *this;
  part.panels_.outputs = count;
  part.panels_.data += first / kernels().width * panels_.panel_bytes;
  if (bias_) part.panels_.bias += first;
  return part;
}

Matrix Matrix::exact() const {
  Matrix same = *this;
  if (panels_.format == Format::BF16) same.panels_.format = Format::ExactBF16;
  return same;
}

void Matrix::read_row(long output, float* to) const {
  const long width = kernels().width;
  if (!panels_.block) {
    const uint32_t* words = cell<uint32_t>(output, 0);
    const Half* halves = cell<Half>(output, 0);
    for (long k = 0; k < inputs(); k++) {
      to[k] = panels_.format == Format::F32   ? std::bit_cast<float>(words[k * width])
              : panels_.format == Format::F16 ? from_half(halves[k * width])
                                              : from_bfloat(uint16_t(words[k / 2 * width] >> (k % 2 * 16)));
    }
    return;
  }
  const CodePlaces& places = CodePlaces::of(bits());
  const uint32_t mask = (1 << bits()) - 1;
  for (long index = 0; index < inputs() / panels_.block; index++, to += panels_.block) {
    const uint32_t* words = reinterpret_cast<uint32_t*>(block_at(output, index)) + output % width;
    uint8_t codes[kLargestBlock];
    for (long row = 0; row < block_words(); row++) {
      const uint32_t word = words[row * width] ^ places.flip;
      for (int i = 0; i < places.count; i++) codes[row * places.count + i] = word >> places.shifts[i] & mask;
    }
    if (panels_.format == Format::MXFP4) {
      const float scale = std::bit_cast<float>(uint32_t(*line_at<uint8_t>(output, index)) << 23) / 2;
      for (int i = 0; i < panels_.block; i++) to[i] = scale * kFp4Values[codes[i]];
    } else {
      const Half* line = line_at<Half>(output, index);
      const float scale = from_stored_scale(line[0]), offset = from_stored_scale(line[width]);
      for (int i = 0; i < panels_.block; i++) to[i] = scale * codes[i] + offset;
    }
  }
}

bool Matrix::shares_operands_with(const Matrix& other) const {
  return panels_.format == other.panels_.format && panels_.block == other.panels_.block &&
         inputs() == other.inputs();
}

}  // namespace te
