hostmoe_component(hostmoe_kernels cpu_features.cpp dispatch.cpp registry.cpp tuning.cpp onednn/choice.cpp
             onednn/float_matmul.cpp onednn/narrow_matmul.cpp onednn/primitives.cpp USES hostmoe::dnnl hostmoe_settings)
hostmoe_component(hostmoe_planes planes/dense_codes.cpp planes/encodings.cpp planes/matrix_view.cpp planes/scales.cpp
             planes/unpack.cpp)

# The only objects that get instruction-set flags.
function(hostmoe_target isa)
  hostmoe_component(hostmoe_target_${isa} targets/${isa}.cpp)
  target_compile_options(hostmoe_target_${isa} PRIVATE ${HOSTMOE_KERNEL_FLAGS} ${ARGN})
  set_target_properties(hostmoe_target_${isa} PROPERTIES UNITY_BUILD OFF) # It is one file, and keeps its name.
  if(ARGN)
    set_property(GLOBAL APPEND PROPERTY HOSTMOE_ISAS ${isa})
  endif()
endfunction()

hostmoe_target(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns of the undefined vectors inside its own intrinsics.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
      "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized$<SEMICOLON>-Wno-maybe-uninitialized>")
  hostmoe_target(sse4 -msse4.1)
  hostmoe_target(avx2 ${avx2})
  # Under sanitizers, plain C++ traits of the same widths stand in for these, so that every machine runs them.
  if(NOT HOSTMOE_SANITIZE)
    hostmoe_target(avx_vnni ${avx2} -mavxvnni)
    hostmoe_target(avx512 ${avx512})
    hostmoe_target(avx512_vnni ${avx512} -mavx512vnni)
    hostmoe_target(avx512_vbmi ${avx512} -mavx512vnni -mavx512vbmi)
    hostmoe_target(avx512_bf16 ${avx512} -mavx512vnni -mavx512vbmi -mavx512bf16)
    hostmoe_target(amx ${avx512} -mavx512vnni -mavx512vbmi -mavx512bf16) # oneDNN holds the AMX instructions
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  hostmoe_target(neon_dot -march=armv8.2-a+dotprod)
  hostmoe_target(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()
