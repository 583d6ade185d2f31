hostmoe_component(hostmoe_checkpoint
  checkpoint.cpp families.cpp layer_storage.cpp model.cpp open_model.cpp router.cpp stated_activation.cpp
  stored_matrix.cpp
  gguf/backbone.cpp gguf/gguf_model.cpp gguf/header.cpp gguf/parts.cpp gguf/tensors.cpp
  hub/backbone.cpp hub/config.cpp hub/dimensions.cpp hub/files.cpp hub/hub_model.cpp hub/index.cpp hub/matrix.cpp
  hub/stated_experts.cpp hub/tensors.cpp
  USES hostmoe_io)
