# No ggml is needed to build it: its functions come from the program that loads the plug-in.
add_library(hostmoe_ggml MODULE abi.cpp barrier.cpp buffers.cpp calls.cpp ggml.cpp layer_cache.cpp layouts.cpp loader.cpp
            pages.cpp plugin.cpp router.cpp runner.cpp weights.cpp whole_layer.cpp workers.cpp ../team_call.cpp)
target_link_libraries(hostmoe_ggml PRIVATE hostmoe_internal ${CMAKE_DL_LIBS})
target_link_options(hostmoe_ggml PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(hostmoe_ggml PROPERTIES OUTPUT_NAME hostmoe-ggml LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Every child process inherits it, so it must not bring a C++ runtime along.
add_library(hostmoe_preload SHARED preload.cpp)
target_include_directories(hostmoe_preload PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(hostmoe_preload PRIVATE HOSTMOE_PLUGIN_NAME="$<TARGET_FILE_NAME:hostmoe_ggml>")
target_compile_options(hostmoe_preload PRIVATE -fno-exceptions -funwind-tables)
target_link_libraries(hostmoe_preload PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
target_link_options(hostmoe_preload PRIVATE LINKER:--as-needed)
set_target_properties(hostmoe_preload PROPERTIES OUTPUT_NAME hostmoe-llama LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(hostmoe_ggml hostmoe_preload)

install(TARGETS hostmoe_ggml hostmoe_preload LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
