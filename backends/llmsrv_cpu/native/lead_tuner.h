// How far ahead of one token's pass over the weights to prefetch. The best lead can be half as fast again as the worst,
// and which it is depends on the processor's own prefetcher, so they are tried in turn. No bit depends on it.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>

#include "kernels.h"

namespace llmsrv {

class LeadTuner {
 public:
  // Calls pass(lead).
  template <class Pass>
  void run(const Pass& pass) {
    const size_t turn = passes_++ % kPassesBetweenTrials;
    if (turn >= kTries * kLeads.size()) return pass(kLeads[std::ranges::min_element(fastest_) - fastest_.begin()]);
    if (turn == 0) fastest_.fill(Clock::duration::max());
    const size_t choice = turn % kLeads.size();
    const Clock::time_point start = Clock::now();
    pass(kLeads[choice]);
    fastest_[choice] = std::min(fastest_[choice], Clock::now() - start);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::array kLeads{6144, 2048, kUsualLead};
  static constexpr size_t kTries = 3;
  static constexpr size_t kPassesBetweenTrials = 512;

  size_t passes_ = 0;
  std::array<Clock::duration, kLeads.size()> fastest_{};
};

}  // namespace llmsrv
