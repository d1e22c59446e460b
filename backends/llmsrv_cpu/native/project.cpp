#include "project.h"

#include <algorithm>
#include <cstring>

#include "lattice.h"
#include "pack.h"

namespace llmsrv {
namespace {

constexpr size_t kMostReadAhead = size_t{256} << 10;  // fits any core's second-level cache

void multiply(const Kernels& kernels, const Matrix& matrix, int strip, const MatmulInput& input, float* out) {
  if (is_lattice(matrix.type)) {
    lattice_matmul(kernels, matrix, strip, input, out);
  } else {
    kernels.matmul(matrix, strip, input, matrix.strip(strip + 1), out);
  }
}

void apply(const Kernels& kernels, const Affine& affine, int strip, int first, const MatmulInput& input, float* out) {
  if (affine.matrix->as_stored) {
    multiply(kernels, packed_strip(*affine.matrix, strip), 0, input, out);
  } else {
    multiply(kernels, *affine.matrix, strip, input, out);
  }
  for (const LowRank& term : affine.adapters) {
    if (!term.rows.empty()) term.add_to_strip(kernels, strip, first, input.tokens, out);
  }
  if (!affine.bias) return;
  for (float* row = out; row < out + input.tokens * kStripRows; row += kStripRows) {
    kernels.add(row, affine.bias + strip * kStripRows, kStripRows, row);
  }
}

}  // namespace

void Projection::check(const Buffer& input) const {
  const auto fits = [&](const Affine& affine) {
    return affine.matrix->columns == input.width() && affine.matrix->rows == out->width();
  };
  require(fits(linear) && (!gate || fits(*gate)) && (!residual || residual->width() == out->width()),
          "a matrix does not fit its input or output");
}

bool Projection::reads(InputForm form) const {
  return input_form(linear.matrix->type) == form || (gate && input_form(gate->matrix->type) == form);
}

size_t Projection::weight_bytes() const { return held_bytes(*linear.matrix) + (gate ? held_bytes(*gate->matrix) : 0); }

void Projection::place_strips(NodeMover& mover, int first, int end, int thread) const {
  mover.add(*linear.matrix, first, end, thread);
  if (gate) mover.add(*gate->matrix, first, end, thread);
}

void Projection::run_strip(const Kernels& kernels, int strip, int first, MatmulInput input) const {
  const int count = input.tokens;
  const int column = strip * kStripRows;
  alignas(kVectorBytes) float sums[kMatmulTokens * kStripRows];
  if (keep_floats) input.wanted_next[0] = {out->row(first) + column, out->pitch()};
  if (residual) input.wanted_next[1] = {residual->row(first) + column, residual->pitch()};
  apply(kernels, linear, strip, first, input, sums);
  if (gate) {
    input.wanted_next[0] = input.wanted_next[1] = {};
    alignas(kVectorBytes) float gates[kMatmulTokens * kStripRows];
    apply(kernels, *gate, strip, first, input, gates);
    for (int i = 0; limit > 0 && i < count * kStripRows; ++i) {
      gates[i] = std::min(gates[i], limit);
      sums[i] = std::clamp(sums[i], -limit, limit);
    }
    kernels.activate(function, gates, sums, count * kStripRows, sums);
  }
  if (activated) kernels.activate(function, sums, nullptr, count * kStripRows, sums);
  if (cap > 0) kernels.cap(cap, count * kStripRows, sums);
  for (int row = first; row < first + count; ++row) {
    float* values = sums + (row - first) * kStripRows;
    if (residual) kernels.add(values, residual->row(row) + column, kStripRows, values);
    if (keep_floats) std::memcpy(out->row(row) + column, values, kStripRows * sizeof(float));
    out->quantize(row, column, values, kStripRows);
  }
}

ProjectStage::ProjectStage(const Buffer& input, std::vector<Projection> projections, const ThreadPool& threads,
                           Region& scratch)
    : input_(input), projections_(std::move(projections)), scratch_(scratch) {
  const auto add_adapters = [this](Affine& affine) {
    for (LowRank& term : affine.adapters) adapters_.push_back(&term);
  };
  for (Projection& projection : projections_) {
    projection.check(input);
    add_adapters(projection.linear);
    if (std::optional<Affine>& gate = projection.gate; gate) add_adapters(*gate);
    reads_groups_ |= projection.reads(InputForm::Groups);
    strips_ += projection.linear.matrix->strips();
    weight_bytes_ += projection.weight_bytes();
  }
  for (int thread = 0; thread < threads.size(); ++thread) {
    const int first = threads.first_task(thread, strips_);
    const auto [projection, strip] = locate(first);
    const Matrix& matrix = *projection->linear.matrix;
    const int strips = std::min(matrix.strips() - strip, threads.first_task(thread + 1, strips_) - first);
    first_reads_.emplace_back(matrix.strip(strip), std::min(kMostReadAhead, strips * matrix.strip_bytes()));
  }
}

std::pair<const Projection*, int> ProjectStage::locate(int strip) const {
  const Projection* projection = projections_.data();
  for (; strip >= projection->linear.matrix->strips(); ++projection) strip -= projection->linear.matrix->strips();
  return {projection, strip};
}

void ProjectStage::place_weights(NodeMover& mover) const {
  for (int task = 0, thread = 0; task < strips_; ++task) {
    while (task >= ThreadPool::first_task(thread + 1, strips_, mover.threads())) ++thread;
    const auto [projection, strip] = locate(task);
    projection->place_strips(mover, strip, strip + 1, thread);
  }
}

void ProjectStage::run(const StepContext& step) {
  const int rows = step.rows(input_.selected());
  reduce_rows(step, input_, adapters_, scratch_);
  if (reads_groups_) {
    step.grouped.resize(input_.width(), rows);
    quantize_groups(step, input_, rows, std::identity{});
  }
  if (rows > 0) step.tuner.run(rows, weight_bytes_, [&](const Leads& leads) { run_rows(step, rows, leads); });
}

void ProjectStage::run_rows(const StepContext& step, int rows, const Leads& leads) const {
  const int chunk = chunk_rows(step.kernels, rows);
  step.threads.run(ceil_div(rows, chunk) * strips_, [&](int task, int /*thread*/) {
    const int first = task / strips_ * chunk;
    const auto [projection, strip] = locate(task % strips_);
    MatmulInput input = step.grouped.input(input_, first, std::min(chunk, rows - first));
    input.leads = &leads;
    projection->run_strip(step.kernels, strip, first, input);
  });
}

}  // namespace llmsrv
