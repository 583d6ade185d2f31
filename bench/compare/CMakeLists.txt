# The contestants that scripts/compare loads.
find_package(ggml QUIET)
if(NOT ggml_FOUND OR HOSTMOE_SANITIZE)
  return()
endif()

add_library(hostmoe_engine MODULE exports.cpp hostmoe_engine.cpp)
target_link_libraries(hostmoe_engine PRIVATE hostmoe_bench)

add_library(ggml_engine MODULE exports.cpp ggml_engine.cpp)
target_include_directories(ggml_engine PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ggml_engine PRIVATE ggml::ggml)

set_target_properties(hostmoe_engine ggml_engine PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
