set(ggml_folder ${HOSTMOE_LLAMA_CPP_DIR}/ggml)
if(NOT EXISTS ${ggml_folder}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "HOSTMOE_LLAMA_CPP_DIR must name llama.cpp's source, but ${HOSTMOE_LLAMA_CPP_DIR} has no "
                      "ggml/src/ggml-backend-impl.h")
endif()

# What that tree's ggml_version() and ggml_commit() will return.
file(READ ${ggml_folder}/CMakeLists.txt ggml_project)
if(NOT ggml_project MATCHES "VERSION_MAJOR ([0-9]+)\\).*VERSION_MINOR ([0-9]+)\\).*VERSION_PATCH ([0-9]+)\\)")
  message(FATAL_ERROR "${ggml_folder}/CMakeLists.txt states no version: this llama.cpp is too old for the plug-in")
endif()
set(ggml_version ${CMAKE_MATCH_1}.${CMAKE_MATCH_2}.${CMAKE_MATCH_3})
set(watched ${ggml_folder}/CMakeLists.txt)
set(ggml_commit unknown)
find_package(Git QUIET)
if(GIT_FOUND AND EXISTS ${HOSTMOE_LLAMA_CPP_DIR}/.git)
  execute_process(COMMAND ${GIT_EXECUTABLE} rev-parse HEAD --absolute-git-dir WORKING_DIRECTORY ${ggml_folder}
                  OUTPUT_VARIABLE answers ERROR_QUIET)
  if(answers MATCHES "^([0-9a-f]+)\n([^\n]+)")
    set(ggml_commit ${CMAKE_MATCH_1})
    if(EXISTS ${CMAKE_MATCH_2}/logs/HEAD)
      list(APPEND watched ${CMAKE_MATCH_2}/logs/HEAD) # so that building again follows a `git pull`
    endif()
  endif()
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${watched})

add_library(hostmoe_ggml_objects OBJECT buffer.cpp buffer_choice.cpp buffer_state.cpp cpu_hook.cpp layer_cache.cpp
            pages.cpp plugin.cpp runner.cpp support.cpp weights.cpp whole_layer.cpp workers.cpp ../openmp.cpp)
target_include_directories(hostmoe_ggml_objects SYSTEM PUBLIC ${ggml_folder}/include ${ggml_folder}/src)
target_compile_definitions(hostmoe_ggml_objects PRIVATE HOSTMOE_VERSION="${PROJECT_VERSION}")
target_link_libraries(hostmoe_ggml_objects PUBLIC hostmoe_internal ${CMAKE_DL_LIBS})
# No ggml is linked: its functions come from the program that loads the plug-in.
target_link_options(hostmoe_ggml_objects INTERFACE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_library(hostmoe_ggml MODULE abi.cpp)
target_link_libraries(hostmoe_ggml PRIVATE hostmoe_ggml_objects)
target_compile_definitions(hostmoe_ggml PRIVATE HOSTMOE_GGML_VERSION="${ggml_version}"
                                                HOSTMOE_GGML_COMMIT="${ggml_commit}")
set_target_properties(hostmoe_ggml PROPERTIES OUTPUT_NAME hostmoe-ggml LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_options(hostmoe_ggml PRIVATE LINKER:-z,nodelete) # ggml's CPU device keeps pointers into it.

add_library(hostmoe_preload MODULE preload.cpp)
target_include_directories(hostmoe_preload PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(hostmoe_preload PRIVATE HOSTMOE_PLUGIN_NAME="$<TARGET_FILE_NAME:hostmoe_ggml>")
target_link_libraries(hostmoe_preload PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(hostmoe_preload PROPERTIES OUTPUT_NAME hostmoe-llama LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(hostmoe_ggml hostmoe_preload)

install(TARGETS hostmoe_ggml hostmoe_preload LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
