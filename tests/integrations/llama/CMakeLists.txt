set(ggml_source ${HOSTMOE_LLAMA_CPP_DIR}/ggml)

# The preloaded library comes before ggml, as it would through LD_PRELOAD.
hostmoe_suite(llama beside_gpu_test.cpp graph_test.cpp graphs.cpp stand_in_gpu.cpp)
target_include_directories(llama_tests SYSTEM PRIVATE ${ggml_source}/src)
target_link_libraries(llama_tests PRIVATE hostmoe_preload ggml::ggml ${CMAKE_DL_LIBS})
target_compile_definitions(llama_tests PRIVATE HOSTMOE_PLUGIN="$<TARGET_FILE:hostmoe_ggml>")
add_dependencies(llama_tests hostmoe_ggml)

hostmoe_suite(llama_abi abi_test.cpp ${PROJECT_SOURCE_DIR}/integrations/llama/abi.cpp
              ${PROJECT_SOURCE_DIR}/integrations/llama/ggml.cpp)
target_compile_definitions(llama_abi_tests PRIVATE HOSTMOE_MISFITS="${CMAKE_CURRENT_BINARY_DIR}")

# misfit(<kind> <source> <text> <replacement>) builds one of ggml's files with a change to it or to its headers. ggml's
# libraries supply the rest.
function(misfit kind source text replacement)
  file(GLOB headers ${ggml_source}/include/*.h ${ggml_source}/src/*.h)
  foreach(path ${headers} ${ggml_source}/src/${source})
    file(READ ${path} content)
    string(REPLACE "${text}" "${replacement}" content "${content}")
    get_filename_component(name ${path} NAME)
    file(CONFIGURE OUTPUT ${kind}/${name} CONTENT "@content@" @ONLY)
  endforeach()
  add_library(misfit_${kind} MODULE ${CMAKE_CURRENT_BINARY_DIR}/${kind}/${source})
  target_compile_definitions(misfit_${kind} PRIVATE _GNU_SOURCE GGML_VERSION="0" GGML_VERSION_MAJOR=${ggml_VERSION_MAJOR}
                             GGML_COMMIT="0")
  file(CONFIGURE OUTPUT ${kind}/ggml-version.h CONTENT "")
  target_compile_options(misfit_${kind} PRIVATE -O0 -w -fvisibility=default)
  target_link_libraries(misfit_${kind} PRIVATE -Wl,--no-as-needed,-Bsymbolic ggml::ggml)
  set_target_properties(misfit_${kind} PROPERTIES EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD OFF)
  add_dependencies(llama_abi_tests misfit_${kind})
endfunction()
misfit(longer_tensor ggml.c "char padding[8]" "char padding[72]")
misfit(tensor ggml.c "int32_t flags" "int : 32; int : 32; int : 32; int : 32; int32_t flags")
misfit(operation ggml.c "(result, 2, alpha)" "(result, 4, alpha)")
misfit(graph ggml.c "* use_counts;//" "* use_counts; long long : 64; //")
misfit(buffer ggml-backend.cpp "void         (*memset_tensor)" "long long : 64; void (*memset_tensor)")

# Whole models, through llama.cpp's own programs: those of a plain build, or of one with its Vulkan backend.
set(HOSTMOE_LLAMA_PROGRAMS "" CACHE PATH "The folder with llama-cli and the other programs built from that tree")
set(HOSTMOE_LLAMA_PACKAGES "" CACHE PATH "The folder with the environments of packaged versions of llama.cpp")
if(HOSTMOE_LLAMA_PROGRAMS)
  set(suites ci models)
  if(EXISTS ${HOSTMOE_LLAMA_PROGRAMS}/libggml-vulkan.so)
    set(suites vulkan)
  endif()
  if(HOSTMOE_LLAMA_PACKAGES)
    list(APPEND suites packages)
  endif()
  foreach(suite IN LISTS suites)
    add_test(NAME llama_${suite}
             COMMAND ${HOSTMOE_PYTEST} -q -s -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/${suite}_test.py)
    set_tests_properties(llama_${suite} PROPERTIES LABELS llama RUN_SERIAL ON TIMEOUT 3600 ENVIRONMENT
      "PYTHONPATH=${PROJECT_SOURCE_DIR};LLAMA_PROGRAMS=${HOSTMOE_LLAMA_PROGRAMS};HOSTMOE=$<TARGET_FILE:hostmoe_cli>;PACKAGES=${HOSTMOE_LLAMA_PACKAGES}")
  endforeach()
endif()
