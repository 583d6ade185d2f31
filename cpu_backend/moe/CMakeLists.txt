hostmoe_component(hostmoe_moe engine.cpp layer_name.cpp loaded_layer.cpp meter_list.cpp validate.cpp
                  paging/page_placer.cpp paging/pager.cpp paging/source_files.cpp
                  store/holding.cpp store/layer_weights.cpp store/load_job.cpp store/residency.cpp
                  layout/decision.cpp layout/ledger.cpp layout/plan.cpp layout/speed_probe.cpp
                  export/copy_job.cpp export/matrix_writer.cpp export/unpack.cpp
                  schedule/chunk.cpp schedule/cut.cpp schedule/line.cpp schedule/plan.cpp schedule/zones.cpp
                  ahead/coordinator.cpp ahead/governor.cpp ahead/guess.cpp ahead/packed_router.cpp ahead/reader.cpp
                  ahead/target.cpp
                  call/down.cpp call/forward_job.cpp call/gate_up.cpp call/kernel_chooser.cpp call/methods.cpp call/paging.cpp
                  call/prepare.cpp call/products.cpp call/routing.cpp call/slots.cpp call/workspace.cpp
                  USES hostmoe_kernels hostmoe_sources hostmoe_tasks nlohmann_json::nlohmann_json)
