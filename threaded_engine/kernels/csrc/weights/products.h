// Matrix products, spread over the pool.
#pragma once

#include <initializer_list>

#include "weights/matrix.h"

namespace te {

struct Operands {
  const std::byte* data;
  long rows, stride;
};

// `row(index, buffer)` returns a row of activations, and may build it in `buffer`.
// The result lives in the pool until the next call.
template <class Row> Operands build_operands(Pool& pool, const Matrix& matrix, long rows, const Row& row) {
  const long stride = kernels().operand_bytes(matrix.panels());
  std::byte* data = pool.operands.get<std::byte>(rows * stride);
  pool.run_rows(rows, matrix.inputs(), [&](long r, Scratch& scratch) {
    kernels().make_operand(matrix.panels(), row(r, scratch.get(matrix.inputs())), data + r * stride);
  });
  return {data, rows, stride};
}

Operands make_operands(Pool&, const Matrix&, long rows, const float* x);

struct Product {
  const Matrix* matrix;
  float* y;  // rows by matrix->outputs()
  bool add = false;
};

// Several products of the same operands, as one job.
void multiply(Pool&, const Operands&, std::initializer_list<Product>);

// y = silu(x * gate) * (x * up)
void multiply_gated(Pool&, const Operands&, const Matrix& gate, const Matrix& up, float* y);

// Row r of `y` is row r / (rows / x_rows) of `x` times experts[chosen[r]].
void multiply_experts(Pool&, const std::vector<Matrix>& experts, const float* x, long x_rows,
                      const uint32_t* chosen, long rows, float* y);

}  // namespace te
