// Plain loops that read memory or multiply bytes as fast as one core can. They share no code with the kernels.
#pragma once

#include <cstdint>
#include <iterator>
#include <span>

#include "leads.h"

namespace llmsrv {

// Brings in every cache line, with one of the kernels' leads or, for the last way, with no prefetching.
constexpr size_t kWaysToRead = std::size(kAllLeads) + 1;
uint8_t read_lines(std::span<const uint8_t> memory, size_t way);

// Returns how many products it summed.
int64_t multiply_bytes(int64_t rounds);

}  // namespace llmsrv
