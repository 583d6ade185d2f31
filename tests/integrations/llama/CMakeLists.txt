hostmoe_suite(llama beside_gpu_test.cpp graph_test.cpp graphs.cpp stand_in_gpu.cpp)
target_include_directories(llama_tests SYSTEM PRIVATE ${HOSTMOE_LLAMA_CPP_DIR}/ggml/src)
target_link_libraries(llama_tests PRIVATE ggml::ggml)
target_compile_definitions(llama_tests PRIVATE HOSTMOE_PLUGIN="$<TARGET_FILE:hostmoe_ggml>"
                                               HOSTMOE_MISFITS="${CMAKE_CURRENT_BINARY_DIR}")
add_dependencies(llama_tests hostmoe_ggml)

# misfit(<kind> <version> <text> <replacement>) builds the plug-in's check against headers that differ in one way.
function(misfit kind version text replacement)
  foreach(header include/ggml.h include/ggml-alloc.h include/ggml-backend.h include/ggml-cpp.h include/gguf.h
                 src/ggml-backend-impl.h)
    file(READ ${HOSTMOE_LLAMA_CPP_DIR}/ggml/${header} source)
    string(REPLACE "${text}" "${replacement}" source "${source}")
    get_filename_component(name ${header} NAME)
    file(GENERATE OUTPUT ${kind}/${name} CONTENT "${source}")
  endforeach()
  add_library(misfit_${kind} MODULE ${PROJECT_SOURCE_DIR}/integrations/llama/abi.cpp)
  target_include_directories(misfit_${kind} SYSTEM BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${kind})
  target_link_libraries(misfit_${kind} PRIVATE hostmoe_ggml_objects)
  target_compile_definitions(misfit_${kind} PRIVATE HOSTMOE_GGML_VERSION="${version}" HOSTMOE_GGML_COMMIT="unknown")
  set_target_properties(misfit_${kind} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(llama_tests misfit_${kind})
endfunction()
misfit(version 0.0.1 "" "")
misfit(table ${ggml_VERSION} "struct ggml_backend_i {" "struct ggml_backend_i { void (*added)(void);")
misfit(operations ${ggml_VERSION} "GGML_OP_DUP," "GGML_OP_DUP, GGML_OP_ADDED,")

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
