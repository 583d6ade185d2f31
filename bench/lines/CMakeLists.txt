# The library's own scheduler, compiled once more so that each of its loads and stores calls hooks.cpp. That is what
# ThreadSanitizer's compiler pass does; its runtime is not linked.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" OR HOSTMOE_SANITIZE)
  return()
endif()

add_executable(count_lines EXCLUDE_FROM_ALL hooks.cpp machine.cpp main.cpp)
foreach(part runtime tasks moe)
  get_target_property(sources hostmoe_${part} SOURCES)
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/cpu_backend/${part}/)
  add_library(traced_${part} OBJECT EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(traced_${part} PRIVATE hostmoe_${part})
  target_compile_options(traced_${part} PRIVATE -O2 -fsanitize=thread -Wno-tsan -include
                                                ${CMAKE_CURRENT_SOURCE_DIR}/builtins.hpp)
  set_target_properties(traced_${part} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(count_lines PRIVATE traced_${part})
endforeach()
target_link_libraries(count_lines PRIVATE hostmoe_fixtures)
foreach(function memcpy memmove memset pthread_mutex_lock _ZNSt6chrono3_V212steady_clock3nowEv)
  target_link_options(count_lines PRIVATE LINKER:--wrap=${function})
endforeach()
