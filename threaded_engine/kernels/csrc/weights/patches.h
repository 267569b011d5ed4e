// What the rows' adapters add to a job of products.
#pragma once

#include "weights/products.h"

namespace te {

class Patches {
 public:
  // Takes each adapted row through the first half of its update, as a job of its own.
  Patches(Pool&, std::span<const Product>);

  // Adds the second half to a block of a term's results, which `y` points to.
  void add(const Term&, long row, long rows, long column, long columns, float* y, long y_stride) const;

 private:
  // Some rows of a term that have the same adapter.
  struct Patch {
    const Term* term;
    Adapter::Change change;
    long first, count;  // in `rows_`
    long lows_at;
  };

  void plan(const Term&);
  void narrow(const Patch&, Scratch&) const;

  std::vector<Patch> patches_;  // in the order of their terms' addresses
  std::vector<long> rows_;      // ascending within a patch
  long low_floats_ = 0;
  std::optional<Buffer<>> lows_;
};

}  // namespace te
