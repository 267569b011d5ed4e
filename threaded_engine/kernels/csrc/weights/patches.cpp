#include "weights/patches.h"

namespace te {
namespace {

constexpr long kPatchRows = 24;

}  // namespace

Patches::Patches(Pool& pool, std::span<const Product> products) {
  for (const Product& product : products) {
    plan(product.term);
    if (product.factor) plan(*product.factor);
  }
  if (patches_.empty()) return;
  lows_.emplace(pool, low_floats_);
  pool.run(patches_.size(), [&](long index, Scratch& scratch) { narrow(patches_[index], scratch); });
}

void Patches::plan(const Term& term) {
  if (term.input->adapters().empty()) return;
  const RowAdapters adapters = term.input->adapters().subspan(term.first, term.rows);
  const long start = rows_.size();
  for (long r = 0; r < term.rows; r++) {
    if (adapters[r]) rows_.push_back(r);
  }
  std::ranges::sort(rows_.begin() + start, rows_.end(), {},
                    [&](long r) { return std::pair(adapters[r], r); });
  for (long first = start, end = start; first < std::ssize(rows_); first = end) {
    const Adapter* adapter = adapters[rows_[first]];
    while (end < std::min(std::ssize(rows_), first + kPatchRows) && adapters[rows_[end]] == adapter) end++;
    if (const Adapter::Change change = adapter->change_to(*term.matrix)) {
      patches_.push_back({&term, change, first, end - first, low_floats_});
      low_floats_ += round_up((end - first) * change.update->rank, 16);  // whole cache lines
    }
  }
}

void Patches::narrow(const Patch& patch, Scratch& scratch) const {
  const Term& term = *patch.term;
  const long inputs = term.matrix->inputs();
  float* buffer = scratch.get(patch.count * inputs);
  const float* x[kPatchRows];
  for (long i = 0; i < patch.count; i++)
    x[i] = term.input->row(term.first + rows_[patch.first + i], buffer + i * inputs);
  kernels().narrow(*patch.change.update, x, patch.count, *lows_ + patch.lows_at);
}

void Patches::add(const Term& term, long row, long rows, long column, long columns, float* y,
                  long y_stride) const {
  for (const Patch& patch : std::ranges::equal_range(patches_, &term, {}, &Patch::term)) {
    const LowRank& update = *patch.change.update;
    long within[kPatchRows], count = 0, skipped = 0;
    for (const long r : std::span(rows_).subspan(patch.first, patch.count)) {
      if (r < row) skipped++;
      if (row <= r && r < row + rows) within[count++] = r - row;
    }
    kernels().widen(update, *lows_ + patch.lows_at + skipped * update.rank, within, count,
                    patch.change.first + column, columns, y, y_stride);
  }
}

}  // namespace te
