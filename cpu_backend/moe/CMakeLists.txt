hostmoe_component(hostmoe_moe engine.cpp loaded_layer.cpp validate.cpp
                  store/convert_scales.cpp store/copy_job.cpp store/holding.cpp store/layer_weights.cpp store/load_job.cpp
                  store/matrix_writer.cpp store/page_placer.cpp store/pager.cpp store/plain_codes.cpp
                  store/residency.cpp store/source_files.cpp store/unpack.cpp
                  schedule/chunk.cpp schedule/cut.cpp schedule/line.cpp schedule/plan.cpp
                  call/down.cpp call/forward_job.cpp call/gate_up.cpp call/kernel_chooser.cpp call/paging.cpp call/prepare.cpp
                  call/products.cpp call/routing.cpp call/slots.cpp call/workspace.cpp
                  USES hostmoe_kernels hostmoe_sources hostmoe_tasks)
