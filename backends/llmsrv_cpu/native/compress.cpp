#include "compress.h"

#include <algorithm>
#include <limits>

namespace llmsrv {
namespace {

constexpr int kTaskColumns = 64;
constexpr int kRunningRows = 3;  // of the state, for each half

}  // namespace

CompressStage::CompressStage(const Buffer& x, const Buffer& gates, const Buffer& out, const StatePool& pool, int layer,
                             Pooling how)
    : x_(x), gates_(gates), out_(out), pool_(pool), layer_(layer), how_(how) {
  require(out.width() % kLanes == 0, "compressed heads must be multiples of 16");
  require(how.ratio > 0 && x.width() == how.halves * out.width() && gates.width() == x.width(),
          "the inputs do not fit their entries");
  require(pool.floats(layer) == static_cast<size_t>(1 + kRunningRows * how.halves) * out.width(),
          "the entries do not fit their state");
}

RunningSoftmax CompressStage::running(const Columns& own, int half) const {
  const size_t size = out_.width();
  float* greatest = own.state + (1 + kRunningRows * half) * size + own.first;
  return {greatest, greatest + size, greatest + 2 * size};
}

void CompressStage::take_token(const Kernels& kernels, const Columns& own, int row, int position) const {
  const int offset = position % how_.ratio;
  float* latest = own.state + own.first;
  if (position == 0) std::fill_n(latest, own.count, 0.0F);
  for (int half = 0; half < how_.halves; ++half) {
    const RunningSoftmax sums = running(own, half);
    if (position == 0 || (offset == 0 && half == 0)) {
      std::fill_n(sums.greatest, own.count, -std::numeric_limits<float>::infinity());
      std::fill_n(sums.total, own.count, 0.0F);
      std::fill_n(sums.sum, own.count, 0.0F);
    }
    const int column = half * out_.width() + own.first;
    const float* bias = how_.position_bias + static_cast<size_t>(offset) * x_.width();
    kernels.pool_token({x_.row(row) + column, gates_.row(row) + column, bias + column}, own.count, sums);
  }
  if (offset == how_.ratio - 1) {
    const RunningSoftmax last = running(own, how_.halves - 1);
    for (int i = 0; i < own.count; ++i) latest[i] = last.sum[i] / last.total[i];
    if (how_.halves > 1) {  // the next block's second half goes on from this one's first
      const RunningSoftmax first = running(own, 0);
      std::copy_n(first.greatest, own.count, last.greatest);
      std::copy_n(first.total, own.count, last.total);
      std::copy_n(first.sum, own.count, last.sum);
    }
  }
  std::copy_n(latest, own.count, out_.row(row) + own.first);
}

void CompressStage::run_span(const Kernels& kernels, const Span& span, int row, int first_column) const {
  const int size = out_.width();
  const Columns own{pool_.at(span.state, layer_), first_column, std::min(kTaskColumns, size - first_column)};
  auto save = span.saves.begin();
  for (int done = 0; done < span.length; ++done) {
    take_token(kernels, own, row + done, span.position + done);
    if (save == span.saves.end() || save->first != done + 1) continue;
    float* copy = pool_.at((save++)->second, layer_);
    for (int at = own.first; at < (1 + kRunningRows * how_.halves) * size; at += size) {
      std::copy_n(own.state + at, own.count, copy + at);
    }
  }
}

void CompressStage::run(const StepContext& step) {
  const std::vector<Span>& spans = step.batch.spans;
  std::vector<int> rows{0};
  for (const Span& span : spans) rows.push_back(rows.back() + span.length);
  const int count = static_cast<int>(spans.size());
  step.threads.run(count * ceil_div(out_.width(), kTaskColumns), [&](int task, int /*thread*/) {
    run_span(step.kernels, spans[task % count], rows[task % count], task / count * kTaskColumns);
  });
}

}  // namespace llmsrv
