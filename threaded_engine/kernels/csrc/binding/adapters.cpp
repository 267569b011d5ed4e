// LoRAs, and which of them each row takes.
#include <nanobind/ndarray.h>

#include "binding/module.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace te;

namespace {

using Halves = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// It is filled before any row takes it.
struct Filling {
  std::shared_ptr<Adapter> shared = std::make_shared<Adapter>();
};

bool is(const Halves& a, long rows, long columns) {
  return a.dtype().code == nb::dtype<float>().code && a.itemsize() == sizeof(Half) &&
         long(a.shape(0)) == rows && long(a.shape(1)) == columns;
}

void add(Filling& adapter, const Matrix& matrix, const Halves& down, const Halves& up, float gain) {
  const long rank = down.shape(0);
  require(is(down, rank, matrix.inputs()) && is(up, matrix.outputs(), rank),
          "an update must be float16, and fit its matrix");
  adapter.shared->add(matrix, rank, static_cast<const Half*>(down.data()),
                      static_cast<const Half*>(up.data()), gain);
}

}  // namespace

void bind_adapters(nb::module_& m) {
  nb::class_<Filling>(m, "Adapter")
      .def(nb::init<>())
      .def("add", add, "matrix"_a, "down"_a, "up"_a, "gain"_a, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<ops::Choice>(m, "Choice")
      .def("__init__", [](ops::Choice* self, const std::vector<std::optional<Filling>>& adapters) {
        auto all = std::make_shared<std::vector<std::shared_ptr<const Adapter>>>();
        for (const auto& adapter : adapters) all->push_back(adapter ? adapter->shared : nullptr);
        new (self) ops::Choice{std::move(all)};
      });
}
