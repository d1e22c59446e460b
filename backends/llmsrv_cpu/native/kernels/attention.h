// Attention over one tile of the paged cache. Cells that a query cannot see may hold anything, even NaN:
// their scores are overwritten and their values are never read.
#pragma once

#include "../kernels.h"
#include "../simd/vec.h"

namespace llmsrv {
namespace {

// How many vectors of sums each query keeps in registers.
constexpr int vectors_for(int rows) {
  if (kRegs == 1 || rows == 1) return kRegs <= 2 ? 4 : 2;
  return rows <= 3 ? 2 : 1;
}

using TileScores = float[kAttendRows][kTileTokens];

template <class Visit>
LLMSRV_INLINE void with_kv_type(KvType type, const Visit& visit) {
  switch (type) {
    case KvType::F32: return visit(Constant<KvType::F32>{});
    case KvType::F16: return visit(Constant<KvType::F16>{});
    case KvType::Q8_0: return visit(Constant<KvType::Q8_0>{});
  }
}

// Dimension d of a page's 16 keys.
template <KvType Type>
LLMSRV_INLINE Vec load_keys(const uint8_t* page, unsigned d) {
  const uint8_t* at = page + kPageTokens * kv_row_bytes(Type, d);
  if constexpr (Type == KvType::Q8_0) return load_f16(at) * load_i8(at + (2 + d % kBlockColumns) * kPageTokens);
  return Type == KvType::F16 ? load_f16(at) : load_f32(at);
}

// Dimensions d to d + 15 of one value.
template <KvType Type>
LLMSRV_INLINE Vec load_value(const uint8_t* row, unsigned d) {
  const uint8_t* at = row + kv_row_bytes(Type, d);
  if constexpr (Type == KvType::Q8_0) return splat_f16(at) * load_i8(at + 2 + d % kBlockColumns);
  return Type == KvType::F16 ? load_f16(at) : load_f32(at);
}

template <KvType Type, int Rows>
__attribute__((noinline)) void score_pages(const AttendTile& tile, int first_page, int end_page, TileScores& scores) {
  constexpr int kPages = vectors_for(Rows);
  const int size = tile.head_size;
  const float* queries = tile.queries;
  for (int page = first_page; page < end_page; page += kPages) {
    const uint8_t* keys[kPages];
    const uint8_t* values[kPages];
    const uint8_t* next_keys[kPages];
    repeat<kPages>([&](int p) LLMSRV_LAMBDA {
      keys[p] = tile.keys[lesser(page + p, end_page - 1)];
      values[p] = tile.values[lesser(page + p, end_page - 1)];
      next_keys[p] = tile.keys[lesser(page + kPages + p, end_page - 1)];
    });
    Vec sums[Rows][kPages] = {};
    for (int d = 0; d < size; ++d) {
      Vec key[kPages];
      repeat<kPages>([&](int p) LLMSRV_LAMBDA {
        // Pages lie far apart, so the processor cannot guess the next one.
        __builtin_prefetch((d % 2 ? values[p] : next_keys[p]) + d / 2 * kv_row_bytes(Type, 2 * kPageTokens), 0, 2);
        key[p] = load_keys<Type>(keys[p], d);
      });
      repeat<Rows>([&](int row) LLMSRV_LAMBDA {
        const Vec query = splat(queries[row * size + d]);
        repeat<kPages>([&](int p) LLMSRV_LAMBDA { sums[row][p] = fma(query, key[p], sums[row][p]); });
      });
    }
    repeat<kPages>([&](int p) LLMSRV_LAMBDA {
      if (page + p >= end_page) return;
      repeat<Rows>([&](int row) LLMSRV_LAMBDA { store_f32(scores[row] + (page + p) * kPageTokens, sums[row][p]); });
    });
  }
}

// Scores keys that lie in rows. Each lane sums every sixteenth dimension, and the lanes are then summed.
template <KvType Type, int Rows>
__attribute__((noinline)) void score_rows(const AttendTile& tile, int first, int last, TileScores& scores) {
  constexpr int kTokens = vectors_for(Rows);
  constexpr int kLeadTokens = 4;
  const int size = tile.head_size;
  const float* queries = tile.queries;
  const auto key_at = [&](int t) LLMSRV_LAMBDA {
    const unsigned own = lesser(t, last - 1);
    return tile.keys[own / kPageTokens] + own % kPageTokens * tile.row_stride;
  };
  for (int t = first; t < last; t += kTokens) {
    const uint8_t* keys[kTokens];
    const uint8_t* ahead[kTokens];
    repeat<kTokens>([&](int k) LLMSRV_LAMBDA {
      keys[k] = key_at(t + k);
      ahead[k] = key_at(t + k + kLeadTokens);
    });
    Vec sums[Rows][kTokens] = {};
    for (int d = 0; d < size; d += kLanes) {
      Vec key[kTokens];
      repeat<kTokens>([&](int k) LLMSRV_LAMBDA {
        __builtin_prefetch(ahead[k] + kv_row_bytes(Type, d), 0, 3);
        key[k] = load_value<Type>(keys[k], d);
      });
      repeat<Rows>([&](int row) LLMSRV_LAMBDA {
        const Vec query = load_f32(queries + row * size + d);
        repeat<kTokens>([&](int k) LLMSRV_LAMBDA { sums[row][k] = fma(query, key[k], sums[row][k]); });
      });
    }
    repeat<kTokens>([&](int k) LLMSRV_LAMBDA {
      if (t + k >= last) return;
      repeat<Rows>([&](int row) LLMSRV_LAMBDA { scores[row][t + k] = sum_lanes(sums[row][k]); });
    });
  }
}

// Turns the scores that a row sees into weights, and writes the greatest score and the sum of weights.
LLMSRV_INLINE void weigh(const AttendTile& tile, int row, float* scores, float* totals) {
  const int first = tile.first[row];
  const int last = tile.last[row];
  const float cap = tile.cap;
  const int start = first - first % kLanes;
  const int end = round_up(last, kLanes);
  for (int t = start; cap > 0 && t < end; t += kLanes) store_f32(scores + t, soft_cap(load_f32(scores + t), cap));
  if (const float* bias = tile.bias[row]) {
    const int radius = tile.bias_radius;
    for (int t = first; t < last; ++t) scores[t] += bias[greater(-radius, lesser(t - tile.own[row], radius))];
  }
  for (int t = start; t < first; ++t) scores[t] = -kInfinity;
  for (int t = last; t < end; ++t) scores[t] = -kInfinity;
  Vec greatest = splat(-kInfinity);
  for (int t = start; t < end; t += kLanes) greatest = max(greatest, load_f32(scores + t));
  totals[0] = max_lane(greatest);
  greatest = splat(totals[0]);
  Vec sum = splat(0);
  for (int t = start; t < end; t += kLanes) {
    const Vec weights = exp(load_f32(scores + t) - greatest);
    store_f32(scores + t, weights);
    sum = sum + weights;
  }
  totals[1] = sum_lanes(sum);
}

template <KvType Type, int Rows, int Vectors>
__attribute__((noinline)) void add_dimensions(const AttendTile& tile, const float* weights, int first, int last, int d,
                                              float* partials) {
  const int stride = partial_floats(tile.value_size);
  const int row_bytes = tile.row_stride;
  Vec sums[Rows][Vectors];
  repeat_grid<Rows, Vectors>(
      [&](int row, int v) LLMSRV_LAMBDA { sums[row][v] = load_f32(partials + row * stride + d + v * kLanes); });
  for (int t = first; t < last;) {
    const uint8_t* cell = tile.values[t / kPageTokens] + t % kPageTokens * row_bytes;
    const uint8_t* ahead = tile.next_keys[t / kPageTokens] + t % kPageTokens * row_bytes + kv_row_bytes(Type, d);
    for (const int end = lesser(last, round_up(t + 1, kPageTokens)); t < end;
         ++t, cell += row_bytes, ahead += row_bytes) {
      // These values came while the scores were summed, so memory would be idle now.
      repeat<ceil_div(kv_row_bytes(Type, Vectors * kLanes), kVectorBytes)>(
          [&](int line) LLMSRV_LAMBDA { __builtin_prefetch(ahead + line * kVectorBytes, 0, 2); });
      Vec value[Vectors];
      repeat<Vectors>([&](int v) LLMSRV_LAMBDA { value[v] = load_value<Type>(cell, d + v * kLanes); });
      repeat_grid<Rows, Vectors>([&](int row, int v) LLMSRV_LAMBDA {
        sums[row][v] = fma(splat(weights[row * kTileTokens + t]), value[v], sums[row][v]);
      });
    }
  }
  repeat_grid<Rows, Vectors>(
      [&](int row, int v) LLMSRV_LAMBDA { store_f32(partials + row * stride + d + v * kLanes, sums[row][v]); });
}

template <KvType Type, int Rows>
void add_values(const AttendTile& tile, const float* weights, int first, int last, float* partials) {
  constexpr int kVectors = vectors_for(Rows);
  if (first >= last) return;
  int d = 0;
  for (; d + kVectors * kLanes <= tile.value_size; d += kVectors * kLanes) {
    add_dimensions<Type, Rows, kVectors>(tile, weights, first, last, d, partials);
  }
  for (; d < tile.value_size; d += kLanes) add_dimensions<Type, Rows, 1>(tile, weights, first, last, d, partials);
}

// The positions that all rows see are done together. Each row still adds its own in rising order.
template <KvType Type>
void sum_values(const AttendTile& tile, const TileScores& weights, float* partials) {
  const int stride = partial_floats(tile.value_size);
  const int shared_first = tile.first[tile.rows - 1];
  const int shared_last = greater(shared_first, tile.last[0]);
  for (int row = 0; row < tile.rows; ++row) {
    add_values<Type, 1>(tile, weights[row], tile.first[row], lesser(shared_first, tile.last[row]),
                        partials + row * stride);
  }
  with_count<kAttendRows>(tile.rows, [&](auto rows) LLMSRV_LAMBDA {
    add_values<Type, decltype(rows)::value>(tile, &weights[0][0], shared_first, shared_last, partials);
  });
  for (int row = 0; row < tile.rows; ++row) {
    add_values<Type, 1>(tile, weights[row], shared_last, tile.last[row], partials + row * stride);
  }
}

void attend(const AttendTile& tile, float* partials) {
  const int stride = partial_floats(tile.value_size);
  alignas(kVectorBytes) TileScores scores;
  with_kv_type(tile.key_type, [&](auto type) LLMSRV_LAMBDA {
    with_count<kAttendRows>(tile.rows, [&](auto rows) LLMSRV_LAMBDA {
      constexpr KvType kType = decltype(type)::value;
      constexpr int kRows = decltype(rows)::value;
      const int last = tile.last[kRows - 1];
      if (tile.is_latent) return score_rows<kType, kRows>(tile, tile.first[0], last, scores);
      score_pages<kType, kRows>(tile, tile.first[0] / kPageTokens, ceil_div(last, kPageTokens), scores);
    });
  });
  for (int i = 0; i < tile.rows * stride; i += kLanes) store_f32(partials + i, splat(0));
  for (int row = 0; row < tile.rows; ++row) {
    float* totals = partials + (row + 1) * stride - kLanes;
    totals[0] = -kInfinity;
    if (tile.first[row] < tile.last[row]) weigh(tile, row, scores[row], totals);
  }
  with_kv_type(tile.value_type, [&](auto type) LLMSRV_LAMBDA { sum_values<decltype(type)::value>(tile, scores, partials); });
}

void merge(const float* partial, int value_size, float* running) {
  const int totals = round_up(value_size, kLanes);
  if (partial[totals] == -kInfinity) return;
  if (running[totals] == -kInfinity) {
    for (int i = 0; i <= totals; i += kLanes) store_f32(running + i, load_f32(partial + i));
    return;
  }
  const float greatest = running[totals] > partial[totals] ? running[totals] : partial[totals];
  const Vec old_share = exp(splat(running[totals] - greatest));
  const Vec new_share = exp(splat(partial[totals] - greatest));
  for (int i = 0; i <= totals; i += kLanes) {
    store_f32(running + i, fma(load_f32(partial + i), new_share, load_f32(running + i) * old_share));
  }
  running[totals] = greatest;
}

}  // namespace
}  // namespace llmsrv
