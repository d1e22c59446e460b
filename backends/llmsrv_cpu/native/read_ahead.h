// Decoding waits for memory, so a thread with nothing to do reads the weights that it will want next into its cache.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "layout.h"

namespace llmsrv {

using Bytes = std::span<const uint8_t>;

// One for each thread.
class ReadAhead {
 public:
  // Reads a little of `wanted`, from where it left off. False if there is no more.
  bool advance(const Bytes* wanted) {
    constexpr size_t kBytesAtOnce = 8 * kVectorBytes;
    if (wanted != wanted_) {
      wanted_ = wanted;
      done_ = 0;
    }
    if (!wanted || done_ >= wanted->size()) return false;
    for (const size_t end = done_ + kBytesAtOnce; done_ < end; done_ += kVectorBytes) {
      __builtin_prefetch(wanted->data() + done_, 0, 2);
    }
    return true;
  }

 private:
  const Bytes* wanted_ = nullptr;
  size_t done_ = 0;
};

}  // namespace llmsrv
