#include "weights/products.h"

#include <cstring>
#include <stdexcept>

namespace te {
namespace {

constexpr long kOperandCacheBytes = 192 << 10;  // a block of rows stays in L2 while panels pass by
constexpr long kRowMultiple = 24;               // whole tiles, on every instruction set
constexpr long kTaskBytes = 32 << 10;

// Cuts a product into blocks of rows, and each of those into runs of panels.
struct Grid {
  long rows, block_rows, panels, run_length;

  Grid(const Operands& x, long panel_count, long panel_bytes) : rows(x.rows), panels(panel_count) {
    const long most = std::max(kRowMultiple, kOperandCacheBytes / x.stride);
    block_rows = round_up(ceil_div(std::max(rows, 1L), ceil_div(std::max(rows, 1L), most)), kRowMultiple);
    // At least two panels, or threads would write to the same cache lines.
    run_length = std::max(rows > kRowMultiple ? 2L : 1L, kTaskBytes / panel_bytes);
  }

  // Calls body(first_row, row_count, first_panel, end_panel, scratch).
  template <class Body> void run(Pool& pool, const Body& body) const {
    const long runs = ceil_div(panels, run_length);
    pool.run(ceil_div(rows, block_rows) * runs, [&](long index, Scratch& scratch) {
      const long row = index / runs * block_rows, panel = index % runs * run_length;
      body(row, std::min(block_rows, rows - row), panel, std::min(panels, panel + run_length), scratch);
    });
  }
};

}  // namespace

Operands make_operands(Pool& pool, const Matrix& matrix, long rows, const float* x) {
  return build_operands(pool, matrix, rows, [&](long r, float*) { return x + r * matrix.inputs(); });
}

void multiply(Pool& pool, const Operands& x, std::initializer_list<Product> products) {
  long panels = 0;
  for (const Product& product : products) panels += product.matrix->panel_count();
  const Grid grid(x, panels, products.begin()->matrix->panels().panel_bytes);
  grid.run(pool, [&](long row, long rows, long first, long end, Scratch&) {
    for (const auto& [matrix, y, add] : products) {
      const long from = std::max(first, 0L), to = std::min(end, matrix->panel_count());
      if (from < to) {
        kernels().multiply(matrix->panels(), x.data + row * x.stride, rows, from, to,
                           y + row * matrix->outputs() + from * kernels().width, matrix->outputs(), add);
      }
      first -= matrix->panel_count(), end -= matrix->panel_count();
    }
  });
}

void multiply_gated(Pool& pool, const Operands& x, const Matrix& gate, const Matrix& up, float* y) {
  const Kernels& k = kernels();
  const Grid grid(x, gate.panel_count(), gate.panels().panel_bytes);
  grid.run(pool, [&](long row, long rows, long first, long end, Scratch& scratch) {
    const long columns = std::min(gate.outputs(), end * k.width) - first * k.width;
    float *gates = scratch.get(2 * rows * columns), *ups = gates + rows * columns;
    k.multiply(gate.panels(), x.data + row * x.stride, rows, first, end, gates, columns, false);
    k.multiply(up.panels(), x.data + row * x.stride, rows, first, end, ups, columns, false);
    for (long r = 0; r < rows; r++) {
      k.activate(Activation::Silu, gates + r * columns, ups + r * columns, columns,
                 y + (row + r) * gate.outputs() + first * k.width);
    }
  });
}

void multiply_experts(Pool& pool, const std::vector<Matrix>& experts, const float* x, long x_rows,
                      const uint32_t* chosen, long rows, float* y) {
  std::vector<std::vector<long>> members(experts.size());
  for (long r = 0; r < rows; r++) members.at(chosen[r]).push_back(r);
  for (size_t e = 0; e < experts.size(); e++) {
    const Matrix& expert = experts[e];
    const long count = members[e].size(), outputs = expert.outputs();
    if (!count) continue;
    const Operands operands = build_operands(pool, expert, count, [&](long i, float*) {
      return x + members[e][i] / (rows / x_rows) * expert.inputs();
    });
    float* results = pool.work.get(count * outputs);
    multiply(pool, operands, {{&expert, results}});
    for (long i = 0; i < count; i++)
      std::memcpy(y + members[e][i] * outputs, results + i * outputs, 4 * outputs);
  }
}

}  // namespace te
