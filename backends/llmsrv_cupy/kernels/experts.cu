// Sorts a micro-batch's tokens by expert, into tiles that each go through one expert's matrices, and sums the results.
// A choice is one of a token's experts, and a place is its row among the tiles.
#include "staged.cuh"

constexpr int kMostExperts = 1024;

// Has a warp list the `count` best of `size` ranks, best first and ties by lower number. Every lane sees each of them.
template <class Rank, class Take>
INLINE void for_best(int size, int count, Rank rank, Take take) {
  float last_rank = 0.0F;
  int last = -1;
  for (int place = 0; place < count; ++place) {
    float best_rank = minus_infinity();
    int best = size;
    for (int index = lane_id(); index < size; index += kWarp) {
      const float own = rank(index);
      const bool is_left = last < 0 || own < last_rank || (own == last_rank && index > last);
      if (is_left && (best == size || own > best_rank)) best_rank = own, best = index;
    }
    last_rank = lanes_max(best_rank);
    last = -lanes_max(best_rank == last_rank ? -best : -size);
    take(place, last, last_rank);
  }
}

// Grid: [token], a warp each. NaN counts as -inf.
KERNEL(kWarp, 4)
route(const float* __restrict__ scores, int stride, int experts, int used, int renormalized,
      const float* __restrict__ gains, int* __restrict__ chosen, float* __restrict__ shares) {
  const auto score = [&](int expert) { return fmaxf(scores[i64(blockIdx.x) * stride + expert], minus_infinity()); };
  chosen += blockIdx.x * used;
  float peak = 0.0F, total = 0.0F;
  for_best(experts, used, score, [&](int choice, int expert, float own) {
    if (choice == 0) peak = own;
    total += expf(own - peak);
    if (lane_id() == 0) chosen[choice] = expert;
  });
  if (!renormalized) {
    total = 0.0F;
    for (int expert = lane_id(); expert < experts; expert += kWarp) total += expf(score(expert) - peak);
    total = lanes_sum(total);
  }
  for (int choice = 0; lane_id() == 0 && choice < used; ++choice) {
    const int expert = chosen[choice];
    shares[blockIdx.x * used + choice] = expf(score(expert) - peak) / total * (gains ? gains[expert] : 1.0F);
  }
}

// The same for sigmoid gating, with at most 32 groups.
KERNEL(kWarp, 4)
route_by_sigmoid(const float* __restrict__ scores, int stride, int experts, int used, int renormalized,
                 const float* __restrict__ gains, const float* __restrict__ bias, int groups, int used_groups,
                 int* __restrict__ chosen, float* __restrict__ shares) {
  const int group_size = experts / groups;
  const auto weight = [&](int expert) { return sigmoid(scores[i64(blockIdx.x) * stride + expert]); };
  const auto rank = [&](int expert) { return fmaxf(weight(expert) + (bias ? bias[expert] : 0.0F), minus_infinity()); };
  u32 kept = 1;  // a bit for each group
  if (groups > 1) {
    float first = minus_infinity(), second = first;
    for (int at = 0; lane_id() < groups && at < group_size; ++at) {
      const float own = rank(lane_id() * group_size + at);
      second = fmaxf(second, fminf(first, own));
      first = fmaxf(first, own);
    }
    const auto own_sum = [&](int) { return fmaxf(first + second, minus_infinity()); };
    kept = 0;
    for_best(groups, used_groups, own_sum, [&](int, int group, float) { kept |= 1U << group; });
  }
  const auto kept_rank = [&](int expert) { return kept >> expert / group_size & 1 ? rank(expert) : minus_infinity(); };
  chosen += blockIdx.x * used;
  float total = 1e-20F;  // LEAST_ROUTED_WEIGHT in ops.py
  for_best(experts, used, kept_rank, [&](int choice, int expert, float) {
    total += weight(expert);
    if (lane_id() == 0) chosen[choice] = expert;
  });
  for (int choice = 0; lane_id() == 0 && choice < used; ++choice) {
    const int expert = chosen[choice];
    shares[blockIdx.x * used + choice] =
        weight(expert) / (renormalized ? total : 1.0F) * (gains ? gains[expert] : 1.0F);
  }
}

// One block. A tile that no expert needs gets -1, and so does the source of a place that no token takes.
KERNEL(kThreads, 1)
sort_choices(const int* __restrict__ chosen, int choices, int used, int experts, int tiles, int* __restrict__ places,
             int* __restrict__ sources, int* __restrict__ tile_experts) {
  __shared__ int own_tiles[kMostExperts];
  for (int place = threadIdx.x; place < tiles * kTileTokens; place += kThreads) sources[place] = -1;
  for (int tile = threadIdx.x; tile < tiles; tile += kThreads) tile_experts[tile] = -1;
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
    int count = 0;
    for (int choice = 0; choice < choices; ++choice) count += chosen[choice] == expert;
    own_tiles[expert] = ceil_div(count, kTileTokens);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
    int place = 0;
    for (int earlier = 0; earlier < expert; ++earlier) place += own_tiles[earlier] * kTileTokens;
    for (int choice = 0; own_tiles[expert] && choice < choices; ++choice) {
      if (chosen[choice] != expert) continue;
      tile_experts[place / kTileTokens] = expert;
      sources[place] = choice / used;
      places[choice] = place++;
    }
  }
}

// Grid: [place][columns / kThreads].
KERNEL(kThreads, 4)
gather(const float* __restrict__ x, int stride, int width, const int* __restrict__ sources, int form,
       u8* __restrict__ staged) {
  const int blocks = ceil_div(width, kBlock), column = blockIdx.y * kThreads + threadIdx.x;
  const i64 source = sources[blockIdx.x];
  if (column < blocks * kBlock) {
    stage(source >= 0 && column < width ? x[source * stride + column] : 0.0F, form, staged, blocks, blockIdx.x,
          column / kBlock);
  }
}

// Grid: [token][columns / kThreads].
KERNEL(kThreads, 4)
combine(const float* __restrict__ results, int width, int used, const int* __restrict__ places,
        const float* __restrict__ shares, float* __restrict__ out) {
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= width) return;
  float sum = 0.0F;
  for (int choice = blockIdx.x * used; choice < (blockIdx.x + 1) * used; ++choice) {
    sum = fmaf(results[i64(places[choice]) * width + column], shares[choice], sum);
  }
  out[i64(blockIdx.x) * width + column] = sum;
}
