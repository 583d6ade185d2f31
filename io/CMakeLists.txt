hostmoe_component(hostmoe_io file.cpp json.cpp safetensors.cpp USES nlohmann_json::nlohmann_json)
