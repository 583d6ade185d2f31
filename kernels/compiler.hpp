#pragma once

// Code shared between targets must be inlined or be a template over the target's traits. Otherwise a copy compiled
// for a newer instruction set could become the one that the linker keeps for all.
#define HOSTMOE_INLINE [[gnu::always_inline]] inline

// Unrolls a loop of a constant length fully, so that the arrays it indexes can live in registers.
// Instrumented, the unrolled kernels would take minutes to compile.
#ifdef HOSTMOE_SANITIZED
#define HOSTMOE_UNROLL
#else
#define HOSTMOE_UNROLL _Pragma("GCC unroll 32")
#endif

namespace hostmoe::kernels {

// Several results of one function. Unlike std::array, it has no members that targets could come to share.
template <class T, int Count>
struct Several {
  T at[Count];
};

// The same value, but the compiler no longer knows that. As a loop's bound it keeps the loop rolled, and so within the
// decoded-instruction cache; GCC 12 overrides a pragma that asks for the same.
template <class T>
HOSTMOE_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace hostmoe::kernels
