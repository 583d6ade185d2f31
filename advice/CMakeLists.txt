add_library(hostmoe_advice STATIC commands.cpp fit.cpp holdings.cpp layer_timer.cpp machine.cpp rates.cpp subject.cpp
                                  survey.cpp)
target_link_libraries(hostmoe_advice PUBLIC hostmoe_bench)
target_compile_options(hostmoe_advice PRIVATE $<$<CONFIG:Release>:-O1>) # Nothing here is hot.
if(TARGET hostmoe::cuda_headers)
  target_compile_definitions(hostmoe_advice PRIVATE HOSTMOE_HAS_CUDA)
endif()
