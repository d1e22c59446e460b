#include "adapters.h"

#include <algorithm>
#include <cstring>

namespace llmsrv {
namespace {

// These dot products are too few to fill a strip, and need only the vectors that every processor has.
using Quad = float __attribute__((vector_size(16)));
constexpr int kQuad = 4;
constexpr int kRanksAtOnce = 4;
constexpr int kTaskRanks = 16;
constexpr int kTaskRows = 16;

Quad load(const float* from) {
  Quad values;
  std::memcpy(&values, from, sizeof(values));
  return values;
}

// Each product is summed in one fixed order, whatever the other rows are.
std::array<float, kRanksAtOnce> dots(const float* x, const std::array<const float*, kRanksAtOnce>& a, int width) {
  Quad even[kRanksAtOnce] = {};
  Quad odd[kRanksAtOnce] = {};
  const int whole = width - width % (2 * kQuad);
  for (int column = 0; column < whole; column += 2 * kQuad) {
#pragma GCC unroll 4
    for (int index = 0; index < kRanksAtOnce; ++index) {
      even[index] += load(a[index] + column) * load(x + column);
      odd[index] += load(a[index] + column + kQuad) * load(x + column + kQuad);
    }
  }
  std::array<float, kRanksAtOnce> found{};
#pragma GCC unroll 4
  for (int index = 0; index < kRanksAtOnce; ++index) {
    const Quad both = even[index] + odd[index];
    found[index] = (both[0] + both[1]) + (both[2] + both[3]);
    for (int column = whole; column < width; ++column) found[index] += a[index][column] * x[column];
  }
  return found;
}

struct Piece {
  const LowRank* term;
  int first_rank, first_place;  // a place is an index of the term's rows
};

void reduce(const StepContext& step, const Buffer& x, const Piece& piece) {
  const LowRank& term = *piece.term;
  const int end_rank = std::min(term.rank(), piece.first_rank + kTaskRanks);
  const int end_place = std::min(static_cast<int>(term.rows.size()), piece.first_place + kTaskRows);
  for (int rank = piece.first_rank; rank < end_rank; rank += kRanksAtOnce) {
    const int count = std::min(kRanksAtOnce, end_rank - rank);
    std::array<const float*, kRanksAtOnce> a{};
    for (int index = 0; index < kRanksAtOnce; ++index) {
      a[index] = term.a + static_cast<size_t>(rank + std::min(index, count - 1)) * x.width();
    }
    for (int place = piece.first_place; place < end_place; ++place) {
      const int row = term.rows[place];
      const float scale = term.factor * step.batch.scale(x.selected() ? step.selection[row] : row, term.adapter);
      const auto found = dots(x.row(row), a, x.width());
      float* out = term.reduced + static_cast<size_t>(place) * term.rank() + rank;
      for (int index = 0; index < count; ++index) out[index] = found[index] * scale;
    }
  }
}

}  // namespace

void LowRank::add_to_strip(const Kernels& kernels, int strip, int first, int count, float* sums) const {
  const auto start = std::ranges::lower_bound(rows, first);
  const std::span<const int> own(start, std::lower_bound(start, rows.end(), first + count));
  if (own.empty()) return;
  const MatmulInput input{reduced + (start - rows.begin()) * rank(), rank(), nullptr, static_cast<int>(own.size())};
  alignas(kVectorBytes) float products[kMatmulTokens * kStripRows];
  kernels.matmul(*b, strip, input, b->strip(strip + 1), products);
  const float* product = products;
  for (const int row : own) {
    float* sum = sums + (row - first) * kStripRows;
    kernels.add(sum, product, kStripRows, sum);
    product += kStripRows;
  }
}

void locate_adapters(StepContext& step) {
  const Batch& batch = step.batch;
  require(std::ssize(batch.adapter_scales) == int64_t{step.tokens()} * batch.adapters,
          "the adapters' scales do not match the spans");
  for (const bool selected : {false, true}) {
    auto& lists = step.adapted[selected ? 1 : 0];
    lists.resize(batch.adapters);
    for (int row = 0; row < step.rows(selected); ++row) {
      for (int adapter = 0; adapter < batch.adapters; ++adapter) {
        if (batch.scale(selected ? step.selection[row] : row, adapter) != 0) lists[adapter].push_back(row);
      }
    }
  }
}

void reduce_rows(const StepContext& step, const Buffer& x, std::span<LowRank* const> terms, Region& scratch) {
  const auto& lists = step.adapted[x.selected() ? 1 : 0];
  size_t floats = 0;
  for (LowRank* term : terms) {
    term->rows = {};
    if (term->adapter >= std::ssize(lists)) continue;
    const std::vector<int>& rows = lists[term->adapter];
    // The logits are computed for only the first of the selected rows.
    term->rows = {rows.begin(), std::ranges::lower_bound(rows, step.rows(x.selected()))};
    floats += term->rows.size() * term->rank();
  }
  if (floats == 0) return;
  scratch.reserve(floats * sizeof(float));
  auto* next = scratch.data<float>();
  std::vector<Piece> pieces;
  for (LowRank* term : terms) {
    term->reduced = next;
    next += term->rows.size() * term->rank();
    for (int place = 0; place < std::ssize(term->rows); place += kTaskRows) {
      for (int rank = 0; rank < term->rank(); rank += kTaskRanks) pieces.push_back({term, rank, place});
    }
  }
  step.threads.run(static_cast<int>(pieces.size()), [&](int task, int /*thread*/) { reduce(step, x, pieces[task]); });
}

}  // namespace llmsrv
