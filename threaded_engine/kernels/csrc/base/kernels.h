// The table of single-threaded kernels that isa/ provides once per instruction set.
//
// Every sum runs in order along its reduced axis, with vector lanes across outputs. A row's result
// therefore never depends on which rows share its tile, or on which thread computes it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace te {

using Half = uint16_t;  // IEEE binary16

enum class Format { F32, F16, BF16, ExactBF16, Q8, Q4, MXFP4 };
enum class Activation { Silu, Gelu, GeluTanh, Sigmoid, Softplus, Exp };

// A weight matrix cut into panels of Kernels::width outputs. Within a panel:
//   F32, F16  one row of weights per input;
//   BF16      one row of 32-bit words per two inputs, the even input in the low half;
//             some CPUs round the activations to bfloat16 too, unless the format is ExactBF16;
//   Q8, Q4    per block of inputs: rows of 32-bit words of codes, a row of scales, a row of offsets;
//   MXFP4     per block of 32 inputs: codes as in Q4, then a row of exponents, a byte each.
struct Panels {
  Format format;
  int block;  // inputs that share a scale: 32 or 64, or 16 in Q8; 0 if not quantised
  long outputs, inputs;
  long panel_bytes;
  std::byte* data;
  const float* bias;  // padded to whole panels, or null
};

// Scales and offsets are stored as binary16 times this, which keeps small ones out of the subnormals.
constexpr float kScaleGain = 64;

// What the codes of MXFP4 stand for, doubled.
constexpr int8_t kFp4Values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// How an instruction set wants quantised codes. Each word is split into `lanes` equal lanes; field f
// of lane e holds input f * lanes + e, so one shift and one mask yield `lanes` adjacent inputs.
struct CodeLayout {
  int lanes;
  uint32_t flip;  // XORed into each word: makes bytes signed
};

// An update to a matrix: gain * up * down, in F16, padded with zeros. `up` is in panels. `down` has groups
// of kRankMultiple rows, and within a group, Kernels::lanes inputs of each row in turn.
struct LowRank {
  long rank, inputs;
  float gain;
  const Half *down, *up;
};

constexpr int kRankMultiple = 4;

// One head's keys and values for kPageTokens positions: keys as F16 panels across positions, then
// one row of values per position, padded to whole panels.
constexpr long kPageTokens = 64;

constexpr int kMaxQueries = 24;

struct Query {
  const float* vector;
  float* result;
  long first, end;    // the keys that it sees
  const float* mask;  // added to the scores, or null
  float sink;         // an extra score with no value; -inf for none
  float* weights;     // gets the share of each key that it sees, unless it is null
};

// Some queries that read the same key head.
struct AttentionTask {
  Half* const* pages;
  long head_offset;  // where the head starts within each page
  long key_dim, value_dim;
  float scale, cap;  // scores are capped softly, unless `cap` is 0
  int count;
  Query queries[kMaxQueries];
};

// A causal convolution of some channels, each with its own taps.
struct ConvolutionTask {
  const float* const* inputs;  // a row per token, after `taps - 1` rows of history
  long tokens, taps;
  long first, end, channels;    // the range to compute, and the length of a row
  const float *weights, *bias;  // a row per tap; `bias` may be null
  bool silu;
  float* results;
};

// The heads of a recurrence are multiples of this wide, so that a vector lies within one.
constexpr long kHeadMultiple = 16;

// Some tokens of a linear recurrence, on one strip of its state: `key_dim` rows of Kernels::strip columns.
//   state = decay * state + key * strength * (value - recalled)';  result = query' * state
// With the delta rule, `recalled` is what the decayed state holds for the key; otherwise it is 0.
struct ScanTask {
  float* state;
  long key_dim, tokens;
  long first, end, head_dim;  // the strip's columns among those of all heads
  const float *queries, *keys, *values;
  long stride;
  const float *decays, *strengths;  // per head
  long heads_stride;
  float* results;
  long results_stride;
  bool delta_rule;
};

struct Draw {
  float temperature;  // 0 is greedy
  float floor;        // logits below this are out (top-k)
  float top_p, min_p;
  uint64_t key;  // names the random numbers
};

struct Kernels {
  const char* name;
  long lanes, width, strip;
  CodeLayout q8, q4;

  // Writes one block of a quantised panel from `block` rows of `width` weights. False if one is too
  // large, or not a number. `importance`, per input, may be null.
  bool (*quantize)(const Panels&, const float* weights, const float* importance, std::byte* to);

  // An operand is one row of activations in the form that a matrix's product reads.
  long (*operand_bytes)(const Panels&);
  void (*make_operand)(const Panels&, const float* x, std::byte* operand);
  // Writes the outputs of panels [first, end); `y` is the first of those columns.
  void (*multiply)(const Panels&, const std::byte* operands, long rows, long first, long end, float* y,
                   long y_stride);
  // lows = gain * down * x, for each row.
  void (*narrow)(const LowRank&, const float* const* x, long rows, float* lows);
  // Adds some columns of up * lows to these rows of `y`. The first column begins a panel; `y` points to it.
  void (*widen)(const LowRank&, const float* lows, const long* rows, long count, long first, long columns,
                float* y, long y_stride);

  void (*store_position)(Half* head, long slot, const float* key, long key_dim, const float* value,
                         long value_dim);
  long (*attention_floats)(long keys, long key_dim, long value_dim);
  void (*attend)(const AttentionTask&, float* scratch);

  void (*convolve)(const ConvolutionTask&);
  void (*scan)(const ScanTask&);

  void (*rms_norm)(const float* x, const float* weight, float eps, long size, float* y);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, long size, float* y);
  // y = activation(x), times `factor` unless that is null.
  void (*activate)(Activation, const float* x, const float* factor, long size, float* y);
  // gpt-oss's gate: y = x * sigmoid(1.702 x) * (factor + 1), with x and the factor cut off at `limit`.
  void (*clamped_swiglu)(const float* x, const float* factor, float limit, long size, float* y);
  // y = cap * tanh(x / cap)
  void (*soft_cap)(const float* x, float cap, long size, float* y);

  // Needs 2 * (size + width) floats of scratch. Returns -1 if the logits are not finite.
  int32_t (*sample)(const float* logits, long size, const Draw&, float* scratch);
};

// Defined in dispatch.cpp: the best table that this CPU runs, capped by THREADED_ENGINE_ISA.
const Kernels& kernels();

// These are static so that the linker cannot pick a copy compiled for a wider instruction set.
static constexpr long ceil_div(long a, long b) { return (a + b - 1) / b; }
static constexpr long round_up(long a, long b) { return ceil_div(a, b) * b; }

}  // namespace te
