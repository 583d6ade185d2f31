if(CMAKE_CURRENT_BINARY_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  message(FATAL_ERROR "Build in a folder of its own, with cmake -B: the built package would replace its sources")
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# DLPack's makers publish its header in this package. Debian's copy is too old to have the C exchange interface.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('tvm_ffi').origin)"
                OUTPUT_VARIABLE tvm_ffi_module OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
get_filename_component(tvm_ffi_folder "${tvm_ffi_module}" DIRECTORY)
find_path(dlpack_folder dlpack/dlpack.h HINTS ${tvm_ffi_folder}/include NO_CACHE REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/hostmoe)
# scripts/wheel asks for the stable ABI. Any other build serves one version of Python, and can use all of its interface.
if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
  set(nanobind_library nanobind-static-abi3)
else()
  set(abi "")
  set(nanobind_library nanobind-static)
endif()
nanobind_add_module(hostmoe_python ${abi} NOMINSIZE NB_SUPPRESS_WARNINGS binding/array.cpp binding/backend.cpp
                    binding/batch_arrays.cpp binding/future.cpp binding/gil.cpp binding/gpu_tier.cpp binding/layer.cpp
                    binding/matrix_copy.cpp binding/module.cpp binding/weights.cpp ../integrations/openmp.cpp
                    ../integrations/team_call.cpp)
target_compile_options(${nanobind_library} PRIVATE -w) # not our code
target_include_directories(hostmoe_python SYSTEM PRIVATE ${dlpack_folder})
target_link_libraries(hostmoe_python PRIVATE hostmoe_internal ${CMAKE_DL_LIBS})
target_link_options(hostmoe_python PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_compile_definitions(hostmoe_python PRIVATE HOSTMOE_VERSION="${PROJECT_VERSION}")
set_target_properties(hostmoe_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})

# Links make the build folder a package that follows the sources. The old ones go first, as their files may be gone.
file(GLOB old_links ${package}/*.py ${package}/*.pyi)
file(REMOVE ${package}/bin/hostmoe ${old_links})
file(MAKE_DIRECTORY ${package}/bin)
file(CREATE_LINK ${PROJECT_BINARY_DIR}/hostmoe ${package}/bin/hostmoe SYMBOLIC)
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/hostmoe hostmoe/*)
list(REMOVE_ITEM entries __pycache__)
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/hostmoe/${entry} ${package}/${entry} SYMBOLIC)
endforeach()

# stubgen imports the package, which this machine's Python cannot do if it is built for another or with sanitizers.
if(CMAKE_CROSSCOMPILING OR HOSTMOE_SANITIZE)
  add_custom_target(hostmoe_stubs DEPENDS hostmoe_python)
else()
  nanobind_add_stub(hostmoe_stubs MODULE hostmoe._core OUTPUT ${package}/_core.pyi INCLUDE_PRIVATE DEPENDS hostmoe_python
                    PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stubs.patterns)
endif()

if(SKBUILD)
  set_target_properties(hostmoe_python PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
  install(TARGETS hostmoe_python DESTINATION .)
  install(FILES ${package}/_core.pyi DESTINATION . OPTIONAL)
endif()
