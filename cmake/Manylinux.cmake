# What lets the wheel and the archive run on glibc 2.17, and in a program with any C++ runtime.

# Each binary has a private copy of what it uses of libstdc++, since the one that the program has loaded may be older
# than our compiler. Exceptions still cross between them: all use the system's unwinder, and compare types by name.
add_link_options(-static-libstdc++ LINKER:--exclude-libs,ALL)

# These became part of libc in glibc 2.34. libstdc++ refers to libpthread only weakly, and without it at hand would get
# the oldest version of each function.
add_link_options(LINKER:--as-needed)
link_libraries(-Wl,--push-state,--no-as-needed,-lpthread,--pop-state dl rt)

# The kernels are left out, so that an addition to this header does not compile them again.
set(is_not_kernel $<BOOL:$<FILTER:$<TARGET_PROPERTY:NAME>,EXCLUDE,^hostmoe_target_>>)
add_compile_options("$<${is_not_kernel}:SHELL:-include ${CMAKE_CURRENT_LIST_DIR}/old_glibc.h>")
