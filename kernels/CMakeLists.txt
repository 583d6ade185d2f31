hostmoe_part(hostmoe_kernels dispatch.cpp registry.cpp row_source.cpp onednn/onednn_tile.cpp USES hostmoe::dnnl)

# The only objects that get instruction-set flags. They are optimized in every build type: the tiles rely on inlining.
function(hostmoe_target isa)
  hostmoe_part(hostmoe_target_${isa} targets/${isa}.cpp)
  target_compile_options(hostmoe_target_${isa} PRIVATE -O3 ${ARGN})
endfunction()

hostmoe_target(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  hostmoe_target(avx2 -mavx2 -mfma -mf16c)
endif()
