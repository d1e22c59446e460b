// Dot for x86 without VNNI, which multiplies bytes in pairs into 16 bits. An instruction set's header ends with this.
#pragma once

namespace llmsrv {
namespace {

constexpr int kSignedBias = 0;

template <int Bits>
struct Dot {
  // This many steps of narrow codes sum in 16 bits without overflow, which saves widening each one.
  static constexpr int kNarrowSteps = Bits == 8 ? 1 : 128 >> Bits;

  RegI sum, narrow;

  LLMSRV_INLINE void start(RegI initial) { sum = initial; }

  template <int Step>
  LLMSRV_INLINE void add(RegU weights, const int8_t* codes) {
    const auto four = load<int32_t>(codes + 4 * Step);
    const RegI pairs = Bits == 8 ? reg_signed_pair_products(weights, four) : reg_pair_products(weights, four);
    narrow = Step % kNarrowSteps == 0 ? pairs : reg_add_i16(narrow, pairs);
    // The empty statements stop the compiler from regrouping the sums, which spills every product to the stack.
    if constexpr ((Step + 1) % kNarrowSteps == 0) {
      sum += reg_widen_pairs(narrow);
      asm("" : "+v"(sum));
    } else {
      asm("" : "+v"(narrow));
    }
  }

  [[nodiscard]] LLMSRV_INLINE RegI finish() const { return sum; }
};

}  // namespace
}  // namespace llmsrv
