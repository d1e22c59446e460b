#include "project.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace llmsrv {
namespace {

constexpr size_t kMostReadAhead = size_t{256} << 10;  // fits any core's second-level cache

void apply(const Kernels& kernels, const Affine& affine, int strip, const MatmulInput& input, float* out) {
  kernels.matmul(*affine.matrix, strip, input, affine.matrix->strip(strip + 1), out);
  if (!affine.bias) return;
  for (float* row = out; row < out + input.tokens * kStripRows; row += kStripRows) {
    kernels.add(row, affine.bias + strip * kStripRows, kStripRows, row);
  }
}

}  // namespace

ProjectStage::ProjectStage(const Buffer& input, std::vector<Projection> projections, const ThreadPool& threads)
    : input_(input), projections_(std::move(projections)) {
  for (const Projection& projection : projections_) {
    const int width = projection.out->width();
    const auto fits = [&](const Affine& affine) {
      return affine.matrix->columns == input.width() && affine.matrix->rows == width;
    };
    if (!fits(projection.linear) || (projection.gate && !fits(*projection.gate)) ||
        (projection.residual && projection.residual->width() != width)) {
      throw std::invalid_argument("a matrix does not fit its input or output");
    }
    strips_ += projection.linear.matrix->strips();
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

void ProjectStage::run(const StepContext& step) {
  const int rows = step.rows(input_.selected());
  if (rows == 1) tuner_.run([&](int lead) { run_rows(step, 1, lead); });
  if (rows > 1) run_rows(step, rows, kUsualLead);
}

void ProjectStage::run_rows(const StepContext& step, int rows, int lead) const {
  // Even chunks, since a short last one would read all the weights again for little.
  const int chunk = round_up(ceil_div(rows, ceil_div(rows, kMatmulTokens)), step.kernels.tile_tokens);
  step.threads.run(ceil_div(rows, chunk) * strips_, [&](int task, int /*thread*/) {
    const int first = task / strips_ * chunk;
    const auto [projection, strip] = locate(task % strips_);
    MatmulInput input = input_.input(first, std::min(chunk, rows - first));
    input.lead = lead;
    run_strip(step.kernels, *projection, strip, first, input);
  });
}

void ProjectStage::run_strip(const Kernels& kernels, const Projection& projection, int strip, int first,
                             const MatmulInput& input) const {
  const int count = input.tokens;
  const int column = strip * kStripRows;
  alignas(kVectorBytes) float sums[kMatmulTokens * kStripRows];
  apply(kernels, projection.linear, strip, input, sums);
  if (projection.gate) {
    alignas(kVectorBytes) float gates[kMatmulTokens * kStripRows];
    apply(kernels, *projection.gate, strip, input, gates);
    kernels.silu_times(gates, sums, count * kStripRows, sums);
  }
  for (int row = first; row < first + count; ++row) {
    float* values = sums + (row - first) * kStripRows;
    if (projection.residual) kernels.add(values, projection.residual->row(row) + column, kStripRows, values);
    if (projection.keep_floats) std::memcpy(projection.out->row(row) + column, values, kStripRows * sizeof(float));
    projection.out->quantize(row, column, values, kStripRows);
  }
}

}  // namespace llmsrv
