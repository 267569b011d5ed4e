#include "weights/matrix.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "base/require.h"
#include "weights/numbers.h"

namespace te {
namespace {

constexpr int kLargestBlock = 64;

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

long checked_panel_bytes(Format format, int block, long inputs) {
  const bool affine = format == Format::Q8 || format == Format::Q4;
  const bool known = affine ? block == 32 || block == 64 || (block == 16 && format == Format::Q8)
                            : block == (format == Format::MXFP4 ? 32 : 0);
  require(known && (!block || inputs % block == 0), "the kernels cannot cut this matrix into such blocks");
  return bytes_per_panel(format, block, inputs);
}

// Where each of a word's inputs sits within it: see CodeLayout.
struct CodePlaces {
  int count, lanes, shifts[8];
  uint32_t flip;

  explicit CodePlaces(int bits) : count(32 / bits) {
    const CodeLayout layout = bits == 8 ? kernels().q8 : kernels().q4;
    for (int i = 0; i < count; i++)
      shifts[i] = i % layout.lanes * (32 / layout.lanes) + i / layout.lanes * bits;
    lanes = layout.lanes, flip = layout.flip;
  }

  uint32_t word_of(const uint8_t* codes) const {
    uint32_t word = 0;
    if (lanes == 4) {  // a field is then four codes just as they lie in memory
      uint32_t upper = 0;
      std::memcpy(&word, codes, 4);
      if (count == 8) std::memcpy(&upper, codes + 4, 4);
      word |= upper << 4;
    } else {
      for (int i = 0; i < count; i++) word |= uint32_t(codes[i]) << shifts[i];
    }
    return word ^ flip;
  }

  static const CodePlaces& of(int bits) {
    static const CodePlaces bytes(8), nibbles(4);
    return bits == 8 ? bytes : nibbles;
  }
};

// `count` codes from number `first` on, a byte each; in `spare` if they have to be moved.
const uint8_t* spread(Codes codes, long first, int count, uint8_t* spare) {
  if (!codes.paired) return codes.bytes + first;
  const uint8_t* pairs = codes.bytes + first / 2;
  for (int i = 0; i < count / 2; i++) spare[2 * i] = pairs[i] & 15, spare[2 * i + 1] = pairs[i] >> 4;
  return spare;
}

}  // namespace

float Numbers::operator[](long index) const {
  if (format == Format::F32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return format == Format::BF16 ? from_bfloat(bits) : from_half(bits);
}

void Numbers::read(long first, long count, float* to) const {
  const uint16_t* halves = static_cast<const uint16_t*>(data);
  switch (format) {
    case Format::F32: std::copy_n(static_cast<const float*>(data) + first, count, to); break;
    case Format::F16:
      std::transform(halves + first, halves + first + count, to, [](Half h) { return from_half(h); });
      break;
    default:
      std::transform(halves + first, halves + first + count, to, [](uint16_t b) { return from_bfloat(b); });
  }
}

void survey(Numbers weights, long rows, long inputs, float* sums, float* peaks) {
  std::vector<float> row(inputs);
  for (long n = 0; n < rows; n++) {
    weights.read(n * inputs, inputs, row.data());
    for (long k = 0; k < inputs; k++)
      sums[k] += row[k] * row[k], peaks[k] = std::max(peaks[k], row[k] * row[k]);
  }
}

Matrix::Matrix(Arena& arena, Format format, int block, long outputs, long inputs)
    : panels_{format, block, outputs, inputs, checked_panel_bytes(format, block, inputs), nullptr, nullptr} {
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

// Where a quantised block of the output's panel begins: rows of codes, then its line.
std::byte* Matrix::block_at(long output, long index) const {
  return panels_.data + output / kernels().width * panels_.panel_bytes +
         index * bytes_per_panel(panels_.format, panels_.block, panels_.block);
}

void Matrix::write_codes(long output, long index, const uint8_t* codes) {
  const CodePlaces places = CodePlaces::of(bits());
  const long width = kernels().width;
  uint32_t* words = reinterpret_cast<uint32_t*>(block_at(output, index)) + output % width;
  for (long row = 0, rows = block_words(); row < rows; row++)
    words[row * width] = places.word_of(codes + row * places.count);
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

void Matrix::copy_row(long output, Numbers weights) {
  const long width = kernels().width, count = inputs();
  if (weights.format == Format::F32) {
    float* to = cell<float>(output, 0);
    for (long k = 0; k < count; k++) to[k * width] = weights[output * count + k];
    return;
  }
  const uint16_t* from = static_cast<const uint16_t*>(weights.data) + output * count;
  if (weights.format == Format::F16) {
    Half* to = cell<Half>(output, 0);
    for (long k = 0; k < count; k++) to[k * width] = from[k];
    return;
  }
  uint32_t* to = cell<uint32_t>(output, 0);
  for (long k = 0; k + 1 < count; k += 2, to += width) std::memcpy(to, from + k, 4);
  if (count % 2) *to = from[count - 1];
}

void Matrix::quantize_panel(long first, Numbers weights, const float* importance) {
  const long width = kernels().width, block = panels_.block;
  std::vector<float> columns(block * width);
  float row[kLargestBlock];
  for (long k = 0; k < inputs(); k += block) {
    for (long n = 0; n < std::min(width, outputs() - first); n++) {
      weights.read((first + n) * inputs() + k, block, row);
      for (long i = 0; i < block; i++) columns[i * width + n] = row[i];
    }
    if (!kernels().quantize(panels_, columns.data(), importance ? importance + k : nullptr,
                            block_at(first, k / block))) {
      throw std::domain_error("a weight is too large to quantise, or is not a number");
    }
  }
}

void Matrix::fill(Numbers weights, const float* importance) {
  require(is_affine() || weights.format == panels_.format, "the weights are not in the matrix's format");
  if (is_affine()) {
    for (long n = 0; n < outputs(); n += kernels().width) quantize_panel(n, weights, importance);
  } else {
    for (long n = 0; n < outputs(); n++) copy_row(n, weights);
  }
}

void Matrix::fill_affine(Codes codes, int group, Numbers scales, Numbers offsets) {
  const int block = panels_.block;
  require(is_affine() && group % block == 0, "the codes are not in the matrix's format");
  uint8_t spare[kLargestBlock];
  for (long n = 0, at = 0; n < outputs(); n++) {
    for (long index = 0, blocks = inputs() / block; index < blocks; index++, at += block)
      write_block(n, index, spread(codes, at, block, spare), scales[at / group], offsets[at / group]);
  }
}

void Matrix::fill_mxfp4(Codes codes, const uint8_t* exponents) {
  const int block = panels_.block;
  require(panels_.format == Format::MXFP4, "the codes are not in the matrix's format");
  uint8_t spare[kLargestBlock];
  for (long n = 0, at = 0; n < outputs(); n++) {
    for (long index = 0, blocks = inputs() / block; index < blocks; index++, at += block) {
      write_codes(n, index, spread(codes, at, block, spare));
      *line_at<uint8_t>(n, index) = *exponents++;
    }
  }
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
