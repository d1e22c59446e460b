// The Python face of the CPU backend; _native.pyi describes it. Every long call releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <stdexcept>

#include "ceilings.h"
#include "mapping_guard.h"
#include "pack.h"
#include "program.h"

namespace nb = nanobind;

namespace llmsrv {
namespace {

template <class T, size_t Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;
using RawBytes = Array<const uint8_t, 1>;
using Cells = Array<const int, 1>;

using CacheTuple = std::tuple<int, int, int, std::vector<double>, int, bool, std::pair<int, int>>;
using DeltaTuple = std::tuple<int, int, int, int, int>;
using StateTuple = std::variant<size_t, DeltaTuple>;
using EntryTuple = std::tuple<int, int, int, int>;
using SourcePair = std::pair<int, const Buffer*>;
using LowRankTuple = std::tuple<int, Vector, const Matrix*, float>;
using AffineTuple = std::tuple<const Matrix*, std::optional<Vector>, std::vector<LowRankTuple>>;
using ExpertTuple = std::tuple<std::optional<AffineTuple>, AffineTuple, AffineTuple>;
using ProjectionTuple = std::tuple<AffineTuple, std::optional<AffineTuple>, std::optional<const Buffer*>, const Buffer*,
                                   bool, Activation, float>;
using Pairs = std::vector<std::pair<int, int>>;
using SpanTuple = std::tuple<int, int, std::vector<int>, std::optional<std::vector<int>>, int, Pairs, Pairs, int>;
using LogitsRequestTuple = std::tuple<int, int, std::optional<Array<const uint32_t, 1>>, std::optional<int>>;
using MoveTuple = std::tuple<int, int, int, int, int>;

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

CacheKind kind_numbered(int number) {
  require(number >= 0 && number <= static_cast<int>(CacheKind::State), "there is no such kind of cache");
  return static_cast<CacheKind>(number);
}

void construct(Program* program, const std::string& instruction_set, int threads, const std::vector<CacheTuple>& caches,
               const std::vector<StateTuple>& recurrent, std::tuple<int, int, int> sizes, KvType key_type,
               KvType value_type, const std::vector<EntryTuple>& entries) {
  CachePlan plan{{}, {}, std::get<0>(sizes), std::get<1>(sizes), std::get<2>(sizes), key_type, value_type};
  for (const auto& [kv_heads, head_size, window, frequencies, value_size, is_latent, groups] : caches) {
    plan.attention.push_back(
        {kv_heads, head_size, window, {frequencies}, value_size, is_latent, groups.first, groups.second});
  }
  for (const StateTuple& state : recurrent) {
    if (const auto* delta = std::get_if<DeltaTuple>(&state)) {
      const auto& [key_heads, value_heads, key_size, value_size, taps] = *delta;
      plan.recurrent.emplace_back(DeltaShape{key_heads, value_heads, key_size, value_size, taps});
    } else {
      plan.recurrent.emplace_back(std::get<size_t>(state));
    }
  }
  for (const auto& [size, ratio, window, group] : entries) plan.entries.push_back({size, ratio, window, group});
  new (program) Program(kernels_named(instruction_set), threads, plan);
}

const float* keep(Program& program, const std::optional<Vector>& values, int width) {
  return values ? program.keep_vector(span_of(*values), width) : nullptr;
}

Affine affine(Program& program, const AffineTuple& tuple) {
  const auto& [matrix, bias, adapters] = tuple;
  Affine made{matrix, keep(program, bias, matrix->rows)};
  for (const auto& [adapter, a, b, factor] : adapters) {
    require(adapter >= 0 && b->rows == matrix->rows && !form_of(b->type).quantized(),
            "an adapter does not fit its matrix");
    made.adapters.push_back({adapter, keep(program, a, b->columns * matrix->columns), b, factor});
  }
  return made;
}

void project(Program& program, const Buffer& x, const std::vector<ProjectionTuple>& tuples) {
  std::vector<Projection> projections;
  projections.reserve(tuples.size());
  for (const auto& [linear, gate, residual, out, keep_floats, function, cap] : tuples) {
    projections.push_back({affine(program, linear), gate ? std::optional(affine(program, *gate)) : std::nullopt,
                           residual.value_or(nullptr), out, keep_floats, function, cap});
  }
  program.project(x, std::move(projections));
}

void norm(Program& program, const Buffer& x, const Vector& weight, float epsilon, bool centred,
          const std::optional<Vector>& bias, const Buffer& out) {
  const auto size = static_cast<int>(weight.size());
  program.norm(x, {size, keep(program, weight, size), epsilon, centred, keep(program, bias, size)}, out);
}

void attend(Program& program, const Buffer& q, int cache, int heads, float scale, float cap,
            const std::optional<Vector>& sinks, bool causal, std::optional<int> radius,
            const std::optional<Vector>& position_bias, bool images_both_ways, const Buffer& out) {
  const int bias_radius = position_bias ? static_cast<int>(position_bias->size()) / heads / 2 : 0;
  const float* bias = keep(program, position_bias, heads * (2 * bias_radius + 1));
  program.attend(q, cache,
                 {scale, cap, keep(program, sinks, heads), causal, radius, bias, bias_radius, images_both_ways}, out);
}

void convolve(Program& program, const Buffer& x, int cache, int taps, const Vector& factors,
              const std::optional<Vector>& bias, const Buffer& out) {
  program.convolve(x, cache, {taps, keep(program, factors, taps * x.width()), keep(program, bias, x.width())}, out);
}

void mamba_scan(Program& program, const Buffer& x, const Buffer& steps, int cache, std::tuple<int, int, int, int> shape,
                const std::tuple<Vector, Vector, Vector>& vectors, const Buffer& out) {
  const auto& [heads, head_size, groups, state_size] = shape;
  const auto& [rates, bias, skip] = vectors;
  const MambaWeights weights{keep(program, rates, heads), keep(program, bias, heads), keep(program, skip, heads)};
  program.mamba_scan(x, steps, cache, {heads, head_size, groups, state_size}, weights, out);
}

void gated_delta(Program& program, const Buffer& x, const Buffer& alpha, const Buffer& beta, int cache, int tap_count,
                 const std::tuple<Vector, Vector, Vector>& vectors, float epsilon, bool tiled, const Buffer& out) {
  const auto& [taps, rates, bias] = vectors;
  const DeltaWeights weights{keep(program, taps, tap_count * x.width()), keep(program, rates, alpha.width()),
                             keep(program, bias, alpha.width()), epsilon, tiled};
  program.gated_delta(x, alpha, beta, cache, weights, out);
}

void connect_streams(Program& program, const Buffer& x, const Buffer* update, const Buffer& mixes, const Vector& scales,
                     const Vector& bias, int streams, float epsilon, int iterations, const Buffer& out) {
  require(streams > 0, "there must be a residual stream");
  const HyperConnection how{keep(program, scales, mixes.width()),
                            keep(program, bias, mixes.width()),
                            streams,
                            x.width() / streams,
                            epsilon,
                            iterations};
  program.connect_streams(x, update, mixes, how, out);
}

void pair_rope(Program& program, const Buffer& x, const std::vector<double>& frequencies, int head_size, int ratio,
               const Buffer& out) {
  program.pair_rope(x, {frequencies}, head_size, ratio, out);
}

void compress(Program& program, const Buffer& x, const Buffer& gates, int cache, const Vector& position_bias, int ratio,
              int halves, const Buffer& out) {
  program.compress(x, gates, cache, {keep(program, position_bias, ratio * x.width()), ratio, halves}, out);
}

void top_entries(Program& program, const Buffer& q, const Buffer& weights, SourcePair keys, const Buffer& out) {
  program.top_entries(q, weights, program.entry_source(keys.first, *keys.second), out);
}

void attend_compressed(Program& program, const Buffer& q, const std::vector<SourcePair>& pairs, const Buffer* chosen,
                       float scale, const Vector& sinks, const Buffer& out) {
  std::vector<EntrySource> sources;
  sources.reserve(pairs.size());
  for (const auto& [cache, latest] : pairs) sources.push_back(program.entry_source(cache, *latest));
  const int heads = q.width() / sources.at(0).shape().size;
  program.attend_compressed(q, std::move(sources), {scale, keep(program, sinks, heads), chosen}, out);
}

void mix_experts(Program& program, const Buffer& x, const Buffer& scores, const std::vector<ExpertTuple>& tuples,
                 int used, Activation function, bool renormalized, const std::optional<Vector>& gains, float limit,
                 Gating gating, const std::optional<Vector>& bias, int groups, int used_groups, const Buffer* chosen,
                 const Buffer& out) {
  std::vector<Expert> experts;
  experts.reserve(tuples.size());
  for (const auto& [gate, up, down] : tuples) {
    experts.push_back(
        {gate ? std::optional(affine(program, *gate)) : std::nullopt, affine(program, up), affine(program, down)});
  }
  const Routing routing{used,
                        function,
                        renormalized,
                        keep(program, gains, scores.width()),
                        limit,
                        gating,
                        keep(program, bias, scores.width()),
                        groups,
                        used_groups,
                        chosen};
  program.mix_experts(x, scores, experts, routing, out);
}

void ngram_rows(Program& program, const std::vector<Array<const uint8_t, 2>>& parts, WeightType type, int columns,
                const Array<const uint8_t, 1>& lattice, std::vector<uint64_t> multipliers, std::vector<uint64_t> sizes,
                std::vector<uint64_t> offsets, int boundary, int cache, const Buffer& out) {
  NgramTable table{type, columns, {lattice.data(), lattice.data() + lattice.size()}, {}};
  for (const auto& part : parts) {
    require(part.shape(1) == source_row_bytes(type, columns), "the parts of a table differ in form");
    table.parts.push_back(span_of(part));
  }
  program.ngram_rows(std::move(table), {std::move(multipliers), std::move(sizes), std::move(offsets), boundary}, cache,
                     out);
}

Matrix& borrow_matrix(Program& program, WeightType type, int rows, int columns, const RawBytes& lattice,
                      const RawBytes& data, bool paged, bool as_stored, float factor) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): only packing writes to a matrix
  const Matrix matrix{type, rows, columns, const_cast<uint8_t*>(data.data()), nullptr, paged, as_stored, factor};
  require(data.size() == held_bytes(matrix), "these bytes do not fit the matrix");
  return program.borrow_matrix(matrix, span_of(lattice));
}

void pack_into(Program& program, WeightType type, int columns, const Array<const uint8_t, 2>& rows,
               const Array<uint8_t, 1>& out) {
  const Matrix matrix{type, static_cast<int>(rows.shape(0)), columns, out.data()};
  require(out.size() == held_bytes(matrix), "the packed rows do not fit their room");
  program.pack_into(matrix, rows.data(), rows.shape(1));
}

nb::object to_numpy(std::vector<float>&& values) {
  if (values.empty()) return nb::none();
  auto* kept = new std::vector<float>(std::move(values));
  const nb::capsule owner(kept, [](void* pointer) noexcept { delete static_cast<std::vector<float>*>(pointer); });
  return nb::cast(nb::ndarray<nb::numpy, float>(kept->data(), {kept->size()}, owner));
}

nb::tuple step(Program& program, std::vector<int> tokens, std::vector<SpanTuple> spans,
               const std::vector<LogitsRequestTuple>& logits_requests, const std::vector<MoveTuple>& moves,
               const std::vector<Array<const float, 2>>& inputs, std::vector<int> last_hidden_rows,
               std::vector<int> token_types, std::vector<int> positions, std::vector<int> embedding_rows,
               const std::optional<Array<const float, 2>>& embeddings,
               const std::optional<Array<const int, 2>>& yx_positions, int part,
               const std::optional<Array<const float, 2>>& adapter_scales) {
  Batch batch;
  if (adapter_scales) {
    batch.adapters = static_cast<int>(adapter_scales->shape(1));
    batch.adapter_scales = span_of(*adapter_scales);
  }
  batch.part = part;
  if (yx_positions) batch.yx_positions = span_of(*yx_positions);
  batch.last_hidden_rows = std::move(last_hidden_rows);
  batch.token_types = std::move(token_types);
  batch.positions = std::move(positions);
  batch.embedding_rows = std::move(embedding_rows);
  if (embeddings) batch.embeddings = span_of(*embeddings);
  batch.tokens = std::move(tokens);
  for (auto& [position, length, pages, window_pages, state, saves, images, seen] : spans) {
    batch.spans.push_back({position, length, std::move(pages), std::move(window_pages).value_or(std::vector<int>()),
                           state, std::move(saves), std::move(images), seen});
  }
  for (const auto& [row, top_k, allowed, report] : logits_requests) {
    batch.logits_requests.push_back(
        {row, top_k, allowed ? span_of(*allowed) : std::span<const uint32_t>(), report.value_or(-1)});
  }
  for (const auto& [source, target, length, delta, kind] : moves) {
    batch.moves.push_back({source, target, length, delta, kind_numbered(kind)});
  }
  for (const auto& input : inputs) batch.inputs.push_back(span_of(input));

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
  nb::list outputs;
  for (std::vector<float>& output : result.outputs) outputs.append(to_numpy(std::move(output)));
  return nb::make_tuple(scores, outputs, to_numpy(std::move(result.last_hidden)));
}

template <class Byte>
void check_kv_shape(Program& program, int kind, const Cells& cells, const Array<Byte, 2>& data) {
  require(data.shape(0) == cells.size() && data.shape(1) == program.cell_bytes(kind_numbered(kind)),
          "KV data must be [cells, cell_bytes]");
}

// The names are in the order of the values, and an empty one hides its value.
template <class Enum>
void bind_enum(const nb::module_& module, const char* title, std::initializer_list<const char*> names) {
  nb::enum_<Enum> bound(module, title);
  int number = 0;
  for (const char* name : names) {
    if (*name) bound.value(name, static_cast<Enum>(number));
    ++number;
  }
}

void bind_types(const nb::module_& module) {
  bind_enum<WeightType>(module, "WeightType",
                        {"F32",   "F16",   "BF16",    "Q8_0",   "Q4_0",   "Q4_1",    "Q5_0",  "Q5_1",  "Q4_K",
                         "Q5_K",  "Q6_K",  "Q2_K",    "Q3_K",   "IQ4_NL", "IQ4_XS",  "MXFP4", "NVFP4", "",
                         "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S",  "IQ3_XXS", "IQ3_S"});
  bind_enum<Activation>(module, "Activation",
                        {"silu", "gelu", "gelu_tanh", "sigmoid", "clamped_swiglu", "softplus", "relu2", "identity"});
  bind_enum<Lookup>(module, "Lookup", {"token", "position", "token_type"});
  bind_enum<Gating>(module, "Gating", {"softmax", "sigmoid", "sqrt_softplus"});
  bind_enum<KvType>(module, "KvType", {"F32", "F16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "BF16"});
  nb::class_<Buffer>(module, "Buffer").def_prop_ro("width", &Buffer::width);
  nb::class_<Matrix>(module, "Matrix").def_ro("rows", &Matrix::rows);
}

void bind_mappings(nb::module_& module) {
  nb::class_<MappingGuard>(module, "MappingGuard")
      .def("__init__",
           [](MappingGuard* guard, const RawBytes& all) { new (guard) MappingGuard(all.data(), all.size()); })
      .def_prop_ro("faulted", &MappingGuard::faulted);
  module.def("change_time", change_time);
  module.def(
      "make_private", [](const RawBytes& bytes) { return make_private(bytes.data(), bytes.size()); },
      nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "lock_memory", [](const RawBytes& bytes) { return mlock(bytes.data(), bytes.size()) == 0; },
      nb::call_guard<nb::gil_scoped_release>());
}

void bind_program(const nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  const nb::arg given;  // each argument must be listed if one may be None
  nb::class_<Program>(module, "Program")
      .def("__init__", construct)
      .def("new_buffer", &Program::new_buffer, nb::rv_policy::reference_internal)
      .def(
          "new_matrix",
          [](Program& program, WeightType type, int rows, int columns, const Array<const uint8_t, 1>& lattice)
              -> Matrix& { return program.new_matrix(type, rows, columns, span_of(lattice)); },
          nb::rv_policy::reference_internal)
      .def(
          "pack",
          [](Program& program, const Matrix& matrix, int first_row, const Array<const uint8_t, 2>& rows) {
            program.pack(matrix, first_row, rows.data(), static_cast<int>(rows.shape(0)), rows.shape(1));
          },
          WithoutGil())
      .def("borrow_matrix", borrow_matrix, nb::rv_policy::reference_internal)
      .def("pack_into", pack_into, WithoutGil())
      .def("lock_weights", &Program::lock_weights, WithoutGil())
      .def("worker_ids", [](const Program& program) { return program.threads().worker_ids(); })
      .def("set_spin_time",
           [](const Program& program, int microseconds) {
             program.threads().set_spin_time(std::chrono::microseconds(microseconds));
           })
      .def("place_weights", &Program::place_weights, WithoutGil())
      .def("read_input", &Program::read_input)
      .def("look_up", &Program::look_up)
      .def("replace_rows", &Program::replace_rows)
      .def("add_embeddings", &Program::add_embeddings)
      .def("clamp", &Program::clamp)
      .def("select", &Program::select)
      .def("norm", norm, given, given, given, given, nb::arg().none(), given)
      .def("rope",
           [](Program& program, const Buffer& x, const std::vector<double>& frequencies, const std::vector<int>& axes,
              int head_size, const Buffer& out) { program.rope(x, {frequencies, axes}, head_size, out); })
      .def("activate", &Program::activate, given, given, nb::arg().none(), given)
      .def("scale", [](Program& program, const Buffer& x, const Vector& factors,
                       const Buffer& out) { program.scale(x, keep(program, factors, x.width()), out); })
      .def("columns", &Program::columns)
      .def("join", &Program::join)
      .def("add", &Program::add)
      .def("project", project)
      .def("head_linear", &Program::head_linear)
      .def("remember", &Program::remember, given, nb::arg().none(), given)
      .def("attend", attend, given, given, given, given, given, nb::arg().none(), given, nb::arg().none(),
           nb::arg().none(), given, given)
      .def("convolve", convolve, given, given, given, given, nb::arg().none(), given)
      .def("mamba_scan", mamba_scan)
      .def("gated_delta", gated_delta)
      .def("mix_experts", mix_experts, given, given, given, given, given, given, nb::arg().none(), given, given,
           nb::arg().none(), given, given, nb::arg().none(), given)
      .def("connect_streams", connect_streams, given, nb::arg().none(), given, given, given, given, given, given, given)
      .def("pair_rope", pair_rope)
      .def("compress", compress)
      .def("top_entries", top_entries)
      .def("attend_compressed", attend_compressed, given, given, nb::arg().none(), given, given, given)
      .def("delayed_rope",
           [](Program& program, const Buffer& x, const std::vector<double>& frequencies, const std::vector<int>& axes,
              int cache, const Buffer& out) { program.delayed_rope(x, {frequencies, axes}, cache, out); })
      .def("top_blocks", &Program::top_blocks)
      .def("attend_sparsely", &Program::attend_sparsely)
      .def("ngram_rows", ngram_rows, nb::keep_alive<1, 2>())
      .def("rooted_dots", &Program::rooted_dots)
      .def("finish_with_logits", &Program::finish_with_logits)
      .def("finish_with_outputs", &Program::finish_with_outputs)
      .def("step", step, nb::arg("tokens"), nb::arg("spans"), nb::arg("logits_requests"), nb::arg("moves"),
           nb::arg("inputs"), nb::arg("last_hidden_rows"), nb::arg("token_types"), nb::arg("positions"),
           nb::arg("embedding_rows"), nb::arg("embeddings").none(), nb::arg("yx_positions").none(), nb::arg("part"),
           nb::arg("adapter_scales").none())
      .def(
          "export_kv",
          [](Program& program, int kind, const Cells& cells, const Array<uint8_t, 2>& out) {
            check_kv_shape(program, kind, cells, out);
            program.export_kv(kind_numbered(kind), span_of(cells), out.data());
          },
          WithoutGil())
      .def(
          "import_kv",
          [](Program& program, int kind, const Cells& cells, const Array<const uint8_t, 2>& data) {
            check_kv_shape(program, kind, cells, data);
            program.import_kv(kind_numbered(kind), span_of(cells), data.data());
          },
          WithoutGil())
      .def("start_timing", &Program::start_timing)
      .def("stop_timing", &Program::stop_timing)
      .def("release_pages", &Program::release_pages, WithoutGil());
}

}  // namespace
}  // namespace llmsrv

NB_MODULE(_native, module) {
  using namespace llmsrv;
  nb::set_leak_warnings(false);  // a server exits with its model still loaded
  bind_types(module);
  bind_mappings(module);
  bind_program(module);
  module.attr("STRIP_ROWS") = kStripRows;
  module.attr("WAYS_TO_READ") = kWaysToRead;
  module.def("instruction_sets", instruction_sets);
  module.def("multiply_bytes", multiply_bytes, nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "read_lines", [](const Array<const uint8_t, 1>& memory, size_t way) { return read_lines(span_of(memory), way); },
      nb::call_guard<nb::gil_scoped_release>());
  module.def("takes_blocks", [](WeightType type) { return input_form(type) == InputForm::Blocks; });
  module.def("packed_bytes", [](WeightType type, int rows, int columns) {
    const Matrix matrix{type, rows, columns, nullptr};
    return matrix.strips() * matrix.strip_bytes();
  });
}
