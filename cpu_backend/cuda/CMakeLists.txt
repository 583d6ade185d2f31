hostmoe_component(hostmoe_cuda bridge.cpp default_streams.cpp device.cpp handoff.cpp link.cpp staging.cpp
                  watch_list.cpp USES hostmoe_moe)

if(TARGET hostmoe::cuda_headers)
  file(READ copy.ptx COPY_PTX)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS copy.ptx)
  file(CONFIGURE OUTPUT copy.ptx.inc CONTENT "R\"ptx(${COPY_PTX})ptx\"" @ONLY)
  target_sources(hostmoe_cuda PRIVATE driver.cpp library.cpp)
  target_include_directories(hostmoe_cuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(hostmoe_cuda PUBLIC hostmoe::cuda_headers)
else()
  target_sources(hostmoe_cuda PRIVATE no_driver.cpp)
endif()
