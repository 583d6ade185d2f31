# A newer library must take a program's older, shorter structs. So this builds the interface from a header in which every
# struct has grown, and runs the example on it.
set(header ${PROJECT_SOURCE_DIR}/include/hostmoe/hostmoe.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
file(READ ${header} text)
string(REGEX REPLACE "(  size_t size;[^}]*)}" "\\1  int64_t added_later;\n}" grown "${text}")
if(grown STREQUAL text)
  message(FATAL_ERROR "Found no struct to grow in ${header}")
endif()
file(GENERATE OUTPUT grown/hostmoe/hostmoe.h CONTENT "${grown}")
get_target_property(sources hostmoe_c_api SOURCES)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/c_api/)
add_library(grown_c_api STATIC ${sources})
target_compile_options(grown_c_api PRIVATE -Wno-missing-field-initializers) # The added fields are meant to stay zero.
target_include_directories(grown_c_api BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/grown ${PROJECT_SOURCE_DIR})
target_compile_definitions(grown_c_api PRIVATE HOSTMOE_VERSION="later")
target_link_libraries(grown_c_api PRIVATE hostmoe fmt::fmt)
set_target_properties(grown_c_api PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_executable(example_on_grown_structs ${PROJECT_SOURCE_DIR}/examples/one_layer.c)
target_link_libraries(example_on_grown_structs PRIVATE grown_c_api hostmoe)
set_target_properties(example_on_grown_structs PROPERTIES LINKER_LANGUAGE CXX EXPORT_COMPILE_COMMANDS OFF)
add_test(NAME example_on_grown_structs COMMAND example_on_grown_structs)
set_tests_properties(example_on_grown_structs PROPERTIES PASS_REGULAR_EXPRESSION "0\\.365529")
