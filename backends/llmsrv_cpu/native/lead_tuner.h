// Finds the leads with which this processor reads weights fastest. The best can be half as fast again as the worst.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <iterator>

#include "leads.h"

namespace llmsrv {

// One for all stages. In a trial, successive passes take different leads, so that other load slows all of them alike.
class LeadTuner {
 public:
  // Calls pass(leads), which multiplies so many rows with so many bytes of weights.
  template <class Pass>
  void run(int rows, size_t bytes, const Pass& pass) {
    if (rows > kMostWaitingRows) return pass(kAllLeads[best_]);
    if (passes_to_trial_ > 0) {
      --passes_to_trial_;
      return pass(kAllLeads[best_]);
    }
    const size_t round = tried_ / kChoices;
    const size_t choice = (tried_ + round) % kChoices;  // so that no choice always meets the same kind of stage
    const auto start = std::chrono::steady_clock::now();
    pass(kAllLeads[choice]);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    seconds_a_byte_[choice][round] = time.count() / static_cast<double>(bytes);
    if (++tried_ == kChoices * kRounds) end_trial();
  }

 private:
  static constexpr int kMostWaitingRows = 6;  // more are bound by arithmetic
  static constexpr size_t kChoices = std::size(kAllLeads);
  static constexpr size_t kRounds = 60;
  static constexpr size_t kLongestPause = 65536;

  // The first trials meet cold caches and pages, so the pauses start short.
  void end_trial() {
    std::array<double, kChoices> medians{};
    for (size_t choice = 0; choice < kChoices; ++choice) {
      auto& times = seconds_a_byte_[choice];
      std::ranges::nth_element(times, times.begin() + kRounds / 2);
      medians[choice] = times[kRounds / 2];
    }
    best_ = std::ranges::min_element(medians) - medians.begin();
    tried_ = 0;
    passes_to_trial_ = pause_;
    pause_ = std::min(4 * pause_, kLongestPause);
  }

  size_t best_ = 0, tried_ = 0, passes_to_trial_ = 0, pause_ = 4096;
  std::array<std::array<double, kRounds>, kChoices> seconds_a_byte_{};
};

}  // namespace llmsrv
