set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
list(PREPEND CMAKE_INSTALL_RPATH $ORIGIN)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# Most of a small file's time goes into the same headers and templates, so a target's files are compiled as one. That
# takes a third of the time. Names that are private to a file must therefore be unique within its target.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# Fused multiply-adds are written out, never left to the compiler: results must not depend on which copy of a loop ran.
set(flags -ffp-contract=off -Wall -Wextra -Wshadow -Wnon-virtual-dtor)
# Without the checkout's path in __FILE__, a compiler cache serves every checkout.
list(APPEND flags -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
if(HOSTMOE_WERROR)
  list(APPEND flags -Werror)
endif()
set(HOSTMOE_KERNEL_FLAGS -O3) # in every build type: the kernels rely on inlining
if(HOSTMOE_SANITIZE)
  # These checks make the kernels take minutes to compile, and AddressSanitizer sees the accesses that they would.
  set(HOSTMOE_KERNEL_FLAGS -O1 -fno-sanitize=null,object-size,pointer-overflow)
  list(APPEND flags -fsanitize=${HOSTMOE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer
       -DHOSTMOE_SANITIZED)
  add_link_options(-fsanitize=${HOSTMOE_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")

# hostmoe_component(<name> <source>... [USES <target>...]) declares one folder of the library.
function(hostmoe_component name)
  cmake_parse_arguments(PARSE_ARGV 1 component "" "" USES)
  add_library(${name} OBJECT ${component_UNPARSED_ARGUMENTS})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${name} PUBLIC fmt::fmt ${component_USES})
  # exports.map.in decides what is exported, and can choose only among visible symbols. The kernels stay hidden: they
  # are reached through their tables alone.
  if(NOT name MATCHES "^hostmoe_target_")
    set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET default)
    # Visible functions may still be inlined, and the loader must not merge our constants with another release's.
    target_compile_options(${name} PRIVATE -fno-semantic-interposition $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
  endif()
  set_property(GLOBAL APPEND PROPERTY HOSTMOE_COMPONENTS ${name})
endfunction()
