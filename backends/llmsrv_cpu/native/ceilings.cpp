#include "ceilings.h"

#include <array>
#include <string_view>

#include "kernels.h"

namespace llmsrv {
namespace {

constexpr size_t kLineBytes = 64;
constexpr int kSums = 12;  // which do not wait for each other

// Each of these does one round, and gives the products in one of its sums. What the registers hold does not matter.
#define LLMSRV_EACH_SUM(step) ".irp sum,0,1,2,3,4,5,6,7,8,9,10,11\n" step "\n.endr"

#if defined(__x86_64__)

#define LLMSRV_ROUND(step)                                                                                             \
  asm volatile(LLMSRV_EACH_SUM(step)::                                                                                 \
                   : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", \
                     "xmm12")

int with_simd(int64_t rounds) {
  int products = 64;
  if (__builtin_cpu_supports("avx512vnni")) {
    for (int64_t round = 0; round < rounds; ++round) LLMSRV_ROUND("vpdpbusd %%zmm13, %%zmm14, %%zmm\\sum");
  } else if (__builtin_cpu_supports("avx512bw")) {
    for (int64_t round = 0; round < rounds; ++round) {
      LLMSRV_ROUND("vpmaddubsw %%zmm13, %%zmm14, %%zmm12\nvpaddw %%zmm12, %%zmm\\sum, %%zmm\\sum");
    }
  } else {
    products = 32;
    for (int64_t round = 0; round < rounds; ++round) {
      LLMSRV_ROUND("vpmaddubsw %%ymm13, %%ymm14, %%ymm12\nvpaddw %%ymm12, %%ymm\\sum, %%ymm\\sum");
    }
  }
  asm volatile("vzeroupper");
  return products;
}

#elif defined(__aarch64__)

int with_simd(int64_t rounds) {
  for (int64_t round = 0; round < rounds; ++round) {
    // The encoding of `sdot v(16 + sum).4s, v30.16b, v31.16b`, which the assembler takes only with a flag.
    asm volatile(LLMSRV_EACH_SUM(".inst 0x4e9f97d0 + \\sum")::
                     : "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27");
  }
  return 16;
}

#endif

int without_simd(int64_t rounds) {
  constexpr int kProducts = 16;
  // NOLINTNEXTLINE(misc-const-correctness): the statement of assembly may write it
  std::array<int8_t, size_t{kSums} * kProducts> bytes{};
  for (int64_t round = 0; round < rounds; ++round) {
    int sum = 0;
    asm volatile("" : "+m"(bytes));
    for (const int8_t each : bytes) sum += each * each;
    asm volatile("" : : "r"(sum));
  }
  return kProducts;
}

}  // namespace

uint8_t read_lines(std::span<const uint8_t> memory, size_t way) {
  const int32_t* leads = way < std::size(kAllLeads) ? kAllLeads[way].by_line : nullptr;
  uint8_t sum = 0;
  for (size_t at = 0; at < memory.size(); at += kLineBytes) {
    const uint8_t* line = memory.data() + at;
    if (leads)
      __builtin_prefetch(line + leads[reinterpret_cast<uintptr_t>(line) / kLineBytes % Leads::kPageLines], 0, 3);
    sum ^= *line;
  }
  return sum;
}

int64_t multiply_bytes(int64_t rounds) {
#if defined(__x86_64__) || defined(__aarch64__)
  if (std::string_view((*supported_kernels())->name) != "portable") return rounds * kSums * with_simd(rounds);
#endif
  return rounds * kSums * without_simd(rounds);
}

}  // namespace llmsrv
