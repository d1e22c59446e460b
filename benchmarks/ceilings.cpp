// Reads memory and multiplies bytes as fast as one x86 core can. ceilings.py compiles and runs this.
#include <cstddef>
#include <cstdint>

using Line = int64_t __attribute__((vector_size(64)));

// Some processors are faster with prefetching `lead` lines ahead, and some with none.
extern "C" int64_t read_lines(const Line* lines, size_t count, size_t lead) {
  Line sum{};
  for (size_t at = 0; at < count; ++at) {
    if (lead) __builtin_prefetch(lines + at + lead, 0, 2);
    sum ^= lines[at];
  }
  int64_t all = 0;
  for (int lane = 0; lane < 8; ++lane) all ^= sum[lane];
  return all;
}

// Returns how many products it summed.
extern "C" int64_t multiply_bytes(int64_t rounds) {
#ifdef __AVX512VNNI__
#define STEP "vpdpbusd %%zmm13, %%zmm14, %%zmm\\sum\n"
  constexpr int kProducts = 64;
#else
#define STEP "vpmaddubsw %%ymm13, %%ymm14, %%ymm12\nvpaddw %%ymm12, %%ymm\\sum, %%ymm\\sum\n"
  constexpr int kProducts = 32;
#endif
  for (int64_t round = 0; round < rounds; ++round) {
    asm volatile(".irp sum,0,1,2,3,4,5,6,7,8,9,10,11\n" STEP ".endr" ::
                     : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
                       "xmm12");
  }
  return rounds * 12 * kProducts;
}
