// Attention over entries that all heads share, and the pooling that makes them. In attention each lane owns one head.
#pragma once

#include "../kernels.h"
#include "../simd/vec.h"

namespace llmsrv {
namespace {

constexpr int kProductRows = kRegs == 1 ? 8 : 6;  // of sums that stay in registers

// Element (row, step) of `factors` lies at row * row_stride + step * step_stride.
struct Product {
  const float* factors;
  int row_stride, step_stride;
  const float* vectors;
  int vector_stride, steps;
};

template <int Rows>
__attribute__((noinline)) void multiply_some_rows(const Product& product, int first, float* out, int out_stride) {
  const float* factors = product.factors + first * product.row_stride;
  const float* vectors = product.vectors;
  const int64_t row_stride = product.row_stride;
  Vec sums[Rows] = {};
  for (int step = 0; step < product.steps; ++step, factors += product.step_stride, vectors += product.vector_stride) {
    const Vec vector = load_f32(vectors);
    repeat<Rows>([&](int row) LLMSRV_LAMBDA { sums[row] = fma(splat(factors[row * row_stride]), vector, sums[row]); });
  }
  repeat<Rows>([&](int row) LLMSRV_LAMBDA { store_f32(out + (first + row) * out_stride, sums[row]); });
}

// Writes one vector for each row: the sum over the steps, in order, of its factor times the step's vector.
void multiply_rows(const Product& product, int rows, float* out, int out_stride) {
  for (int first = 0; first < rows; first += kProductRows) {
    with_count<kProductRows>(lesser(kProductRows, rows - first), [&](auto count) LLMSRV_LAMBDA {
      multiply_some_rows<decltype(count)::value>(product, first, out, out_stride);
    });
  }
}

// Fills [entries][heads].
void dot_entries(const EntryTile& tile, const float* queries, float* products) {
  multiply_rows({tile.entries, tile.stride, 1, queries, kLanes, tile.size}, tile.count, products, kLanes);
}

void score_entries(const EntryTile& tile, const float* queries, const float* weights, float* scores) {
  alignas(kVectorBytes) float products[kTileEntries * kLanes];
  dot_entries(tile, queries, products);
  for (int entry = 0; entry < tile.count; ++entry) {
    scores[entry] += sum_lanes(max(splat(0), load_f32(products + entry * kLanes)) * load_f32(weights));
  }
}

void attend_entries(const EntryTile& tile, const float* queries, float* partials) {
  alignas(kVectorBytes) float weights[kTileEntries * kLanes];
  dot_entries(tile, queries, weights);
  Vec greatest = splat(-kInfinity);
  for (int i = 0; i < tile.count * kLanes; i += kLanes) greatest = max(greatest, load_f32(weights + i));
  Vec total = splat(0);
  for (int i = 0; i < tile.count * kLanes; i += kLanes) {
    const Vec weight = exp(load_f32(weights + i) - greatest);
    store_f32(weights + i, weight);
    total = total + weight;
  }
  const int stride = partial_floats(tile.size);
  for (int d = 0; d < tile.size; d += kLanes) {
    multiply_rows({weights, 1, kLanes, tile.entries + d, tile.stride, tile.count}, kLanes, partials + d, stride);
  }
  float lanes[2][kLanes];
  store_f32(lanes[0], greatest);
  store_f32(lanes[1], total);
  for (int head = 0; head < kLanes; ++head) {
    float* totals = partials + head * stride + tile.size;
    store_f32(totals, splat(0));
    totals[0] = lanes[0][head];
    totals[1] = lanes[1][head];
  }
}

void pool_token(const PooledToken& token, int count, const RunningSoftmax& running) {
  for (int i = 0; i < count; i += kLanes) {
    const Vec gate = load_f32(token.gates + i) + load_f32(token.bias + i);
    const Vec before = load_f32(running.greatest + i);
    const Vec greatest = max(before, gate);
    const Vec old_share = exp(before - greatest);
    const Vec new_share = exp(gate - greatest);
    store_f32(running.greatest + i, greatest);
    store_f32(running.total + i, fma(load_f32(running.total + i), old_share, new_share));
    store_f32(running.sum + i, fma(load_f32(running.sum + i), old_share, new_share * load_f32(token.x + i)));
  }
}

void add_scaled(const float* x, float factor, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) store_f32(out + i, fma(load_f32(x + i), splat(factor), load_f32(out + i)));
}

}  // namespace
}  // namespace llmsrv
