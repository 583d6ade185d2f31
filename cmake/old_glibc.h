// What we use of later versions of glibc than 2.17, for x86-64. Manylinux.cmake puts it before each source file.
#pragma once

#include <fpu_control.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef BUS_MCEERR_AO
#define BUS_MCEERR_AO 5
#endif
#ifndef MADV_WIPEONFORK
#define MADV_WIPEONFORK 18
#endif

#if !__GLIBC_PREREQ(2, 30)
static inline pid_t gettid(void) { return (pid_t)syscall(SYS_gettid); }
#endif

#if !__GLIBC_PREREQ(2, 25)
typedef struct {
  fpu_control_t x87;
  unsigned sse;
} femode_t;

static const femode_t hostmoe_default_float_mode = {_FPU_DEFAULT, 0x1f80};
#define FE_DFL_MODE (&hostmoe_default_float_mode)

static inline int fegetmode(femode_t* mode) {
  _FPU_GETCW(mode->x87);
  mode->sse = __builtin_ia32_stmxcsr();
  return 0;
}

static inline int fesetmode(const femode_t* mode) {
  const unsigned raised_exceptions = 0x3f;  // They share the register with the modes, and must stay as they are.
  _FPU_SETCW(mode->x87);
  __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & raised_exceptions) | (mode->sse & ~raised_exceptions));
  return 0;
}
#endif
