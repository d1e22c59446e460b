// Sorts a micro-batch's tokens by expert, into tiles that each go through one expert's matrices, and sums the results.
// A choice is one of a token's experts, and a place is its row among the tiles.
#include "staged.cuh"

constexpr int kMostExperts = 1024;

// Grid: [token], a warp each. Best first, ties by lower number; NaN counts as -inf.
KERNEL(kWarp, 4)
route(const float* __restrict__ scores, int stride, int experts, int used, int renormalized,
      const float* __restrict__ gains, int* __restrict__ chosen, float* __restrict__ shares) {
  const auto score = [&](int expert) { return fmaxf(scores[i64(blockIdx.x) * stride + expert], minus_infinity()); };
  chosen += blockIdx.x * used;
  float peak = 0.0F, last_score = 0.0F, total = 0.0F;
  int last = -1;
  for (int choice = 0; choice < used; ++choice) {
    float best_score = minus_infinity();
    int best = experts;
    for (int expert = lane_id(); expert < experts; expert += kWarp) {
      const float own = score(expert);
      const bool is_left = last < 0 || own < last_score || (own == last_score && expert > last);
      if (is_left && (best == experts || own > best_score)) best_score = own, best = expert;
    }
    last_score = lanes_max(best_score);
    last = -lanes_max(best_score == last_score ? -best : -experts);
    if (choice == 0) peak = last_score;
    total += expf(last_score - peak);
    if (lane_id() == 0) chosen[choice] = last;
  }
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
