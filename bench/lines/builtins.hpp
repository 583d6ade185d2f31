// The traced code includes this first, because the compiler's pass reports neither pauses nor prefetches.
#pragma once

extern "C" void traced_pause();
extern "C" void traced_prefetch(const void* address);

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __builtin_ia32_pause traced_pause
#define __builtin_prefetch(address, ...) traced_prefetch(address)
// NOLINTEND(bugprone-reserved-identifier)
