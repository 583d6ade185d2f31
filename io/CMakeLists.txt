hostmoe_component(hostmoe_io fault_guard.cpp file.cpp json.cpp safetensors.cpp USES nlohmann_json::nlohmann_json)
