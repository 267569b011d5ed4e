// The Python bindings. Import mlx.core first: that loads the libmlx that this module links to.
#include "binding/module.h"

#include "base/dispatch.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace te;
using ops::Array, ops::MaybeArray;

namespace {

Array evaluated(const Array& a) {
  Array result = dense(a, a.dtype());
  result.eval();
  return result;
}

Numbers numbers_of(const Array& a) {
  require(a.dtype() == mx::float32 || a.dtype() == mx::float16 || a.dtype() == mx::bfloat16,
          "weights must be float32, float16 or bfloat16");
  return {a.dtype() == mx::float32   ? Format::F32
          : a.dtype() == mx::float16 ? Format::F16
                                     : Format::BF16,
          a.data<char>()};
}

Matrix pack(Arena& arena, const Array& lazy_weights, int bits) {
  require(lazy_weights.ndim() == 2, "a matrix has two axes");
  const Array weights = evaluated(lazy_weights);
  const auto pool = current_pool();
  std::lock_guard lock(pool->in_use);
  return bits ? Matrix::quantize(*pool, arena, weights.shape(0), weights.shape(1), bits, numbers_of(weights))
              : Matrix::dense(*pool, arena, weights.shape(0), weights.shape(1), numbers_of(weights));
}

Matrix pack_affine(Arena& arena, const Array& lazy_codes, const Array& lazy_scales, const Array& lazy_offsets,
                   int bits, int group) {
  const Array codes = evaluated(lazy_codes), scales = evaluated(lazy_scales),
              offsets = evaluated(lazy_offsets);
  require(codes.ndim() == 2 && codes.dtype() == mx::uint32 && scales.ndim() == 2 &&
              scales.shape() == offsets.shape() && scales.shape(0) == codes.shape(0) &&
              long(scales.shape(1)) * group * bits == codes.shape(1) * 32L,
          "codes, scales and offsets do not fit each other");
  const auto pool = current_pool();
  std::lock_guard lock(pool->in_use);
  return Matrix::affine(*pool, arena, codes.shape(0), long(scales.shape(1)) * group, bits, group,
                        codes.data<uint32_t>(), numbers_of(scales), numbers_of(offsets));
}

Matrix pack_mxfp4(Arena& arena, const Array& lazy_codes, const Array& lazy_exponents) {
  const Array codes = evaluated(lazy_codes), exponents = evaluated(lazy_exponents);
  require(codes.ndim() == 2 && codes.dtype() == mx::uint32 && exponents.dtype() == mx::uint8 &&
              exponents.shape() == mx::Shape{codes.shape(0), codes.shape(1) / 4} && codes.shape(1) % 4 == 0,
          "codes and exponents do not fit each other");
  const auto pool = current_pool();
  std::lock_guard lock(pool->in_use);
  return Matrix::mxfp4(*pool, arena, codes.shape(0), codes.shape(1) * 8L, codes.data<uint32_t>(),
                       exponents.data<uint8_t>());
}

void bind_weights(nb::module_& m) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Matrix>(m, "Matrix")
      .def_prop_ro("outputs", &Matrix::outputs)
      .def_prop_ro("inputs", &Matrix::inputs)
      .def_prop_ro("nbytes", &Matrix::bytes)
      .def("slice", &Matrix::slice)
      .def("exact", &Matrix::exact)
      .def("set_bias", [](Matrix& matrix, const std::vector<float>& bias) {
        require(long(bias.size()) == matrix.outputs(), "the bias does not fit the matrix");
        matrix.set_bias({Format::F32, bias.data()});
      });
  nb::class_<Arena>(m, "Arena")
      .def(nb::init<>())
      .def("pack", pack, "weights"_a, "bits"_a = 0, WithoutGil())
      .def("pack_affine", pack_affine, WithoutGil())
      .def("pack_mxfp4", pack_mxfp4, WithoutGil());
  nb::class_<ops::Experts>(m, "Experts")
      .def_prop_ro("matrices", [](const ops::Experts& experts) { return *experts.shared; })
      .def("__init__", [](ops::Experts* self, std::vector<Matrix> matrices) {
        require(!matrices.empty(), "there must be an expert");
        for (const Matrix& m : matrices)
          require(m.shares_operands_with(matrices[0]) && m.outputs() == matrices[0].outputs(),
                  "experts must have one shape and one format");
        new (self) ops::Experts{std::make_shared<std::vector<Matrix>>(std::move(matrices))};
      });
}

}  // namespace

NB_MODULE(_native, m) {
  // A host may exit with a model loaded, and that is no leak.
  nb::set_leak_warnings(false);
  m.def("isa", [] { return kernels().name; });
  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Kernels* table : supported_kernels()) names.push_back(table->name);
    return names;
  });
  m.def("set_threads", [](int count) {
    if (!thread_pool || thread_pool->size() != count)
      thread_pool = count ? std::make_shared<Pool>(count) : nullptr;
  });
  // mx.clear_cache() holds the GIL while it waits for every stream, those of others too.
  m.def("clear_cache", &mx::clear_cache, nb::call_guard<nb::gil_scoped_release>());
  m.def("free_large_buffers", [] {
    if (thread_pool) thread_pool->free_large_buffers();
  });
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::Silu)
      .value("gelu", Activation::Gelu)
      .value("gelu_approx", Activation::GeluTanh);
  bind_weights(m);
  bind_decoder(m);

  m.def("linear", ops::linear);
  m.def("embed", ops::embed);
  m.def("expert_linear", ops::expert_linear);
  m.def("norm", ops::norm, "x"_a, "weight"_a.none(), "bias"_a.none(), "eps"_a, "centred"_a);
  m.def("activate", ops::activate, "x"_a, "kind"_a, "factor"_a.none() = nb::none());
  m.def("soft_cap", ops::soft_cap);
  m.def("rope", ops::rope);
  m.def("attention", ops::attention, "queries"_a, "keys"_a, "values"_a, "scale"_a, "causal"_a,
        "mask"_a.none(), "sinks"_a.none(), "oldest"_a);
  m.def("sample", ops::sample);
}
