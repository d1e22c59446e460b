// Asks the processor which kernels it can run.
#include <array>

#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace llmsrv {

extern const Kernels kernels_avx512, kernels_avx512bw, kernels_avx2, kernels_neon, kernels_portable;

const Kernels* const* supported_kernels() {
  static const auto supported = [] {
    std::array<const Kernels*, 5> found{};
    int count = 0;
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA has F16C too.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512vnni")) found[count++] = &kernels_avx512;
    if (avx512) found[count++] = &kernels_avx512bw;
    if (avx2) found[count++] = &kernels_avx2;
#elif defined(__aarch64__) && defined(__APPLE__)
    found[count++] = &kernels_neon;
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[count++] = &kernels_neon;
#endif
    found[count] = &kernels_portable;
    return found;
  }();
  return supported.data();
}

}  // namespace llmsrv
