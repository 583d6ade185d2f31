hostmoe_suite(llama beside_gpu_test.cpp graph_test.cpp graphs.cpp stand_in_gpu.cpp)
target_include_directories(llama_tests SYSTEM PRIVATE ${HOSTMOE_LLAMA_CPP_DIR}/ggml/src)
target_link_libraries(llama_tests PRIVATE ggml::ggml)
target_compile_definitions(llama_tests PRIVATE HOSTMOE_PLUGIN="$<TARGET_FILE:hostmoe_ggml>"
                                               HOSTMOE_MISFITS="${CMAKE_CURRENT_BINARY_DIR}")
add_dependencies(llama_tests hostmoe_ggml)

# Whole models, through llama.cpp's own programs: those of a plain build, or of one with its Vulkan backend.
set(HOSTMOE_LLAMA_PROGRAMS "" CACHE PATH "The folder with llama-cli and the other programs built from that tree")
if(HOSTMOE_LLAMA_PROGRAMS)
  set(suites ci models)
  if(EXISTS ${HOSTMOE_LLAMA_PROGRAMS}/libggml-vulkan.so)
    set(suites vulkan)
  endif()
  foreach(suite IN LISTS suites)
    add_test(NAME llama_${suite}
             COMMAND ${HOSTMOE_PYTEST} -q -s -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/${suite}_test.py)
    set_tests_properties(llama_${suite} PROPERTIES LABELS llama RUN_SERIAL ON TIMEOUT 3600 ENVIRONMENT
      "PYTHONPATH=${PROJECT_SOURCE_DIR};LLAMA_PROGRAMS=${HOSTMOE_LLAMA_PROGRAMS};PLUGIN=$<TARGET_FILE:hostmoe_ggml>")
  endforeach()
endif()
