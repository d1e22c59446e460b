// How far ahead of a pass over the weights each cache line is prefetched. No bit depends on it.
#pragma once

#include "layout.h"

namespace llmsrv {

// The lead of a line in bytes, by its place in a page of 4 KB. A run of lines may go on into the second copy.
struct Leads {
  static constexpr int kPageLines = 64;

  int32_t by_line[2 * kPageLines];
};

constexpr Leads lead_of(int bytes) {
  Leads leads{};
  for (int32_t& lead : leads.by_line) lead = bytes;
  return leads;
}

// Successive lines are fetched from different pages, and each page's lines in order. A Xeon's own prefetcher follows
// each page by itself and only so far, so it then has more lines on their way, and one core reads up to half as much
// again.
constexpr Leads leads_across(int pages) {
  Leads leads{};
  for (int line = 0; line < 2 * Leads::kPageLines; ++line) {
    const int own = line % Leads::kPageLines;
    const int page = own % pages;
    const int place = (pages - 1 - page) * (Leads::kPageLines / pages) + own / pages;
    leads.by_line[line] = ((1 + page) * Leads::kPageLines + place - own) * kVectorBytes;
  }
  return leads;
}

constexpr int kLongLead = 16384;
inline constexpr Leads kNoLeads = lead_of(0);
// Which is best depends on the processor. The first is the one to start with.
inline constexpr Leads kAllLeads[] = {lead_of(6144), lead_of(2048), lead_of(kLongLead), leads_across(4),
                                      leads_across(8)};

}  // namespace llmsrv
