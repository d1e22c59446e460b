// Moves cells within the KV pool, and between it and the neutral layout.
#include "cells.cuh"

// One layer's keys or values. The host writes it as eight 64-bit numbers.
struct Store {
  u8* cells;
  const double* rates;
  i64 pairs, type, heads, head_size, head_bytes;
  i64 offset;  // in a cell of the neutral layout
};

struct Move {
  int source, target, length, position_delta;
};

// Grid: [head][store]. Moves may overlap, so one block walks them in order, with a cell for each warp.
KERNEL(kThreads, 4) move_cells(const Store* __restrict__ stores, const Move* __restrict__ moves, int count) {
  __shared__ Words held[kWarps][kMostHeadSize / 4];
  const Store own = stores[blockIdx.y];
  if (blockIdx.x >= own.heads) return;
  const int bytes = own.head_bytes;
  u8* copy = reinterpret_cast<u8*>(held[warp_id()]);
  const auto head_of = [&](int cell) { return own.cells + (cell * own.heads + blockIdx.x) * bytes; };
  const auto copy_head = [bytes](u8* to, const u8* from) {
    if (bytes % 16 == 0) {
      for (int at = 16 * lane_id(); at < bytes; at += 16 * kWarp) store(to + at, load<Words>(from + at));
    } else {
      for (int at = 2 * lane_id(); at < bytes; at += 2 * kWarp) store(to + at, load<u16>(from + at));
    }
  };
  for (int index = 0; index < count; ++index) {
    const Move move = moves[index];
    // A round reads before it writes, so it must be too short to read its own targets.
    const int round = move.target > move.source ? smaller(kWarps, move.target - move.source) : kWarps;
    for (int done = 0; done < move.length; done += round) {
      const int offset = done + warp_id();
      const bool active = warp_id() < round && offset < move.length;
      if (active) copy_head(copy, head_of(move.source + offset));
      __syncthreads();
      if (active && move.position_delta && own.pairs) {
        const auto old_key = [&](int i) { return decode_element(own.type, copy, i); };
        const auto new_key = [&](int i) { return with_rope(old_key, i, own.rates, own.pairs, move.position_delta); };
        encode_head(own.type, new_key, own.head_size, head_of(move.target + offset));
      } else if (active) {
        copy_head(head_of(move.target + offset), copy);
      }
      __syncthreads();
    }
  }
}

// Grid: [cell][store].
KERNEL(kThreads, 4)
transfer_cells(const Store* __restrict__ stores, const int* __restrict__ cells, u8* neutral, int cell_bytes,
               int inward) {
  const Store own = stores[blockIdx.y];
  const int bytes = own.heads * own.head_bytes;
  u8* inside = own.cells + i64(cells[blockIdx.x]) * bytes;
  u8* outside = neutral + i64(blockIdx.x) * cell_bytes + own.offset;
  for (int at = 2 * threadIdx.x; at < bytes; at += 2 * blockDim.x) {
    store((inward ? inside : outside) + at, load<u16>((inward ? outside : inside) + at));
  }
}
