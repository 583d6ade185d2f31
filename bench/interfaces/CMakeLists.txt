# The rows of scripts/bench-interfaces that call the library. They link the shared one, as users' programs do.
if(HOSTMOE_SANITIZE)
  return()
endif()

set(interfaces c cpp)
if(TARGET hostmoe::cuda_headers)
  list(APPEND interfaces stream)
endif()
foreach(interface IN LISTS interfaces)
  add_library(${interface}_engine MODULE ../compare/exports.cpp ${interface}_engine.cpp)
  target_link_libraries(${interface}_engine PRIVATE hostmoe_fixtures)
  set_target_properties(${interface}_engine
                        PROPERTIES HOSTMOE_SHARED ON PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
