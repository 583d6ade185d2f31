hostmoe_component(hostmoe_checkpoint checkpoint.cpp families.cpp layer_storage.cpp model.cpp router.cpp stated_activation.cpp
             stored_matrix.cpp
             gguf/gguf_model.cpp gguf/header.cpp gguf/parts.cpp gguf/tensors.cpp
             hub/config.cpp hub/files.cpp hub/hub_model.cpp hub/index.cpp hub/matrix.cpp hub/tensors.cpp
             USES hostmoe_io)
