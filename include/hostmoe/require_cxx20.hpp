// Every C++ header includes this one first.
#pragma once

// A compiler goes on after #error, and buries it under hundreds more. A missing file is the one error that stops it.
#if !defined(__cplusplus) || __cplusplus <= 201703L
#include "hostmoe needs C++20: compile with -std=c++20 or later, or use the C interface in hostmoe.h"
#endif
