// How the matmuls ask for weights before they need them.
#pragma once

#include "../kernels.h"
#include "panel_block.h"

namespace llmsrv {
namespace {

constexpr int kMostWaitingTokens = 3;  // more do not spend all their time waiting for memory

template <int Count>
LLMSRV_INLINE void prefetch(const uint8_t* at) {
  repeat<ceil_div(Count, kVectorBytes)>([&](int line)
                                            LLMSRV_LAMBDA { __builtin_prefetch(at + line * kVectorBytes, 0, 2); });
}

// A place in the weights, from which each line has a lead.
class Ahead {
 public:
  Ahead() = default;
  LLMSRV_INLINE Ahead(const uint8_t* at, const Leads* leads)
      : at_(at), leads_(leads->by_line + reinterpret_cast<uintptr_t>(at) / kVectorBytes % Leads::kPageLines) {}

  // Prefetches what Count lines lead to. Only lines that are asked into the first-level cache gain from many pages.
  template <int Count, int First = 0>
  LLMSRV_INLINE void prefetch_lines() const {
    static_assert(First + Count <= Leads::kPageLines);
    repeat<Count>([&](int line) LLMSRV_LAMBDA {
      __builtin_prefetch(at_ + (First + line) * kVectorBytes + leads_[First + line], 0, 3);
    });
  }

  // A step's share of so many bytes. The empty statement keeps the compiler from gathering the shares into a burst,
  // which is slower.
  template <int Bytes, int Step>
  LLMSRV_INLINE void prefetch_share() const {
    constexpr int kLines = ceil_div(Bytes, kVectorBytes);
    constexpr int kFirst = ceil_div(Step * kLines, kSteps);
    prefetch_lines<ceil_div((Step + 1) * kLines, kSteps) - kFirst, kFirst>();
    asm volatile("" ::: "memory");
  }

 private:
  const uint8_t* at_ = nullptr;
  const int32_t* leads_ = nullptr;
};

// Reads weights into the cache at an even pace while other weights are being multiplied.
struct Prefetcher {
  const uint8_t* at;
  int pace;
  const Leads* leads = &kNoLeads;

  [[nodiscard]] LLMSRV_INLINE Ahead place() const { return {at, leads}; }

  template <int MostBytes>
  LLMSRV_INLINE void advance() {
    place().prefetch_lines<ceil_div(MostBytes, kVectorBytes)>();
    at += pace;
  }

  // For a pace of whole lines that is known only at run time.
  LLMSRV_INLINE void advance_lines() {
#pragma GCC unroll 1
    for (const uint8_t* end = at + pace; at < end; at += kVectorBytes) place().prefetch_lines<1>();
  }

  // The same with no leads, and into the second-level cache, for many tokens whose operands fill the first.
  LLMSRV_INLINE void advance_far() {
#pragma GCC unroll 1
    for (const uint8_t* end = at + pace; at < end; at += kVectorBytes) prefetch<kVectorBytes>(at);
  }
};

// Prefetches some tokens' rows of what the caller wants next. They take turns over the strip's last runs of columns.
LLMSRV_INLINE void prefetch_wanted(const MatmulInput& input, int first, int count, int run, int runs) {
  if (count <= kMostWaitingTokens) return;
  for (int token = first + runs - 1 - run; token < first + count; token += runs) {
    for (const StripRows& rows : input.wanted_next) {
      if (rows.first)
        prefetch<kStripRows * sizeof(float)>(reinterpret_cast<const uint8_t*>(rows.first + token * rows.pitch));
    }
  }
}

// The whole lines that so many turns must each prefetch to cover `bytes`.
constexpr int line_pace(int bytes, int turns) { return round_up(ceil_div(bytes, turns), kVectorBytes); }

}  // namespace
}  // namespace llmsrv
