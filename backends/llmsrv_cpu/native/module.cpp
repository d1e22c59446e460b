// The Python face of the CPU backend; _native.pyi describes it. Every long call releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "program.h"

namespace nb = nanobind;

namespace llmsrv {
namespace {

template <class T, size_t Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;
using Cells = Array<const int, 1>;

using CacheTuple = std::tuple<int, int, int, std::vector<double>>;
using AffineTuple = std::pair<const Matrix*, std::optional<Vector>>;
using ProjectionTuple =
    std::tuple<AffineTuple, std::optional<AffineTuple>, std::optional<const Buffer*>, const Buffer*, bool>;
using SpanTuple = std::tuple<int, int, std::vector<int>>;
using WantTuple = std::tuple<int, int, std::optional<Array<const uint32_t, 1>>, std::optional<int>>;
using MoveTuple = std::tuple<int, int, int, int>;

template <class AnyArray>
auto span_of(const AnyArray& array) {
  return std::span(array.data(), array.size());
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* const* kernels = supported_kernels(); *kernels; ++kernels) names.emplace_back((*kernels)->name);
  return names;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* const* kernels = supported_kernels(); *kernels; ++kernels) {
    if (name == (*kernels)->name) return **kernels;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

void construct(Program* program, const std::string& instruction_set, int threads, const std::vector<CacheTuple>& caches,
               int pages, KvType key_type, KvType value_type) {
  std::vector<CacheShape> shapes;
  shapes.reserve(caches.size());
  for (const auto& [kv_heads, head_size, window, frequencies] : caches) {
    shapes.push_back({kv_heads, head_size, window, {frequencies}});
  }
  new (program) Program(kernels_named(instruction_set), threads, std::move(shapes), pages, key_type, value_type);
}

void project(Program& program, const Buffer& x, const std::vector<ProjectionTuple>& tuples) {
  const auto affine = [&](const AffineTuple& tuple) {
    const auto& [matrix, bias] = tuple;
    return Affine{matrix, bias ? program.keep_vector(span_of(*bias), matrix->rows) : nullptr};
  };
  std::vector<Projection> projections;
  projections.reserve(tuples.size());
  for (const auto& [linear, gate, residual, out, keep_floats] : tuples) {
    projections.push_back({affine(linear), gate ? std::optional(affine(*gate)) : std::nullopt,
                           residual.value_or(nullptr), out, keep_floats});
  }
  program.project(x, std::move(projections));
}

nb::object to_numpy(std::vector<float>&& values) {
  if (values.empty()) return nb::none();
  auto* kept = new std::vector<float>(std::move(values));
  const nb::capsule owner(kept, [](void* pointer) noexcept { delete static_cast<std::vector<float>*>(pointer); });
  return nb::cast(nb::ndarray<nb::numpy, float>(kept->data(), {kept->size()}, owner));
}

nb::tuple step(Program& program, std::vector<int> tokens, std::vector<SpanTuple> spans,
               const std::vector<WantTuple>& wants, const std::vector<MoveTuple>& moves,
               const std::optional<Array<const float, 2>>& hidden, std::vector<int> state_rows) {
  Batch batch;
  batch.state_rows = std::move(state_rows);
  batch.tokens = std::move(tokens);
  for (auto& [position, length, pages] : spans) batch.spans.push_back({position, length, std::move(pages)});
  for (const auto& [row, top_k, allowed, report] : wants) {
    batch.wants.push_back({row, top_k, allowed ? span_of(*allowed) : std::span<const uint32_t>(), report.value_or(-1)});
  }
  for (const auto& [source, target, length, delta] : moves) batch.moves.push_back({source, target, length, delta});
  if (hidden) batch.hidden = span_of(*hidden);

  StepResult result;
  {
    const nb::gil_scoped_release release;
    result = program.step(batch);
  }
  nb::list scores;
  for (Scores& row : result.scores) {
    scores.append(nb::make_tuple(row.candidates.ids, row.candidates.logits, to_numpy(std::move(row.all_logits)),
                                 row.report.ids, row.report.logits, row.log_sum_exp));
  }
  return nb::make_tuple(scores, to_numpy(std::move(result.hidden)), to_numpy(std::move(result.states)));
}

template <class Byte>
void check_kv_shape(Program& program, const Cells& cells, const Array<Byte, 2>& data) {
  if (data.shape(0) != cells.size() || data.shape(1) != program.kv().cell_bytes()) {
    throw std::invalid_argument("KV data must be [cells, cell_bytes]");
  }
}

void bind_types(const nb::module_& module) {
  nb::enum_<WeightType>(module, "WeightType")
      .value("F32", WeightType::F32)
      .value("F16", WeightType::F16)
      .value("BF16", WeightType::BF16)
      .value("Q8_0", WeightType::Q8_0)
      .value("Q4_0", WeightType::Q4_0)
      .value("Q4_1", WeightType::Q4_1)
      .value("Q5_0", WeightType::Q5_0)
      .value("Q5_1", WeightType::Q5_1)
      .value("Q4_K", WeightType::Q4_K)
      .value("Q5_K", WeightType::Q5_K)
      .value("Q6_K", WeightType::Q6_K);
  nb::enum_<KvType>(module, "KvType").value("F32", KvType::F32).value("F16", KvType::F16).value("Q8_0", KvType::Q8_0);
  nb::class_<Buffer>(module, "Buffer").def_prop_ro("width", &Buffer::width);
  nb::class_<Matrix>(module, "Matrix").def_ro("rows", &Matrix::rows);
}

void bind_program(const nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Program>(module, "Program")
      .def("__init__", construct)
      .def("new_buffer", &Program::new_buffer, nb::rv_policy::reference_internal)
      .def("new_matrix", &Program::new_matrix, nb::rv_policy::reference_internal)
      .def(
          "pack",
          [](Program& program, const Matrix& matrix, int first_row, const Array<const uint8_t, 2>& rows) {
            program.pack(matrix, first_row, rows.data(), static_cast<int>(rows.shape(0)), rows.shape(1));
          },
          WithoutGil())
      .def("read_hidden", &Program::read_hidden)
      .def("look_up", &Program::look_up)
      .def("select", &Program::select)
      .def("norm",
           [](Program& program, const Buffer& x, const Vector& weight, float epsilon, const Buffer& out) {
             program.norm(x, program.keep_vector(span_of(weight), x.width()), epsilon, out);
           })
      .def("rope", [](Program& program, const Buffer& x, const std::vector<double>& frequencies, int head_size,
                      const Buffer& out) { program.rope(x, {frequencies}, head_size, out); })
      .def("silu_times", &Program::silu_times)
      .def("add", &Program::add)
      .def("project", project)
      .def("attend", &Program::attend)
      .def("finish", &Program::finish, nb::arg("result"), nb::arg("states").none())
      .def("step", step, nb::arg("tokens"), nb::arg("spans"), nb::arg("wants"), nb::arg("moves"),
           nb::arg("hidden").none(), nb::arg("state_rows"))
      .def(
          "export_kv",
          [](Program& program, const Cells& cells, const Array<uint8_t, 2>& out) {
            check_kv_shape(program, cells, out);
            program.export_kv(span_of(cells), out.data());
          },
          WithoutGil())
      .def(
          "import_kv",
          [](Program& program, const Cells& cells, const Array<const uint8_t, 2>& data) {
            check_kv_shape(program, cells, data);
            program.import_kv(span_of(cells), data.data());
          },
          WithoutGil())
      .def("release_pages", [](Program& program, int first) { program.kv().release_pages(first); }, WithoutGil());
}

}  // namespace
}  // namespace llmsrv

NB_MODULE(_native, module) {
  using namespace llmsrv;
  nb::set_leak_warnings(false);  // a server exits with its model still loaded
  bind_types(module);
  bind_program(module);
  module.attr("STRIP_ROWS") = kStripRows;
  module.def("instruction_sets", instruction_sets);
  module.def("packed_bytes", [](WeightType type, int rows, int columns) {
    const Matrix matrix{type, rows, columns, nullptr};
    return matrix.strips() * matrix.strip_bytes();
  });
}
