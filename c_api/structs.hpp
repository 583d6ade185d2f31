// Turns the C interface's structs into the C++ ones. Each function throws Error, naming the field at fault.
#pragma once

#include <optional>
#include <string>

#include "hostmoe/hostmoe.h"
#include "hostmoe/hostmoe.hpp"

namespace hostmoe::c_api {

// Thrown through a load when its progress callback asks to stop.
struct Cancelled : Error {
  Cancelled() : Error("the progress callback cancelled the load") {}
};

template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(ErrorKind::invalid_argument, std::string(name) + " is NULL");
  return pointer;
}

BackendOptions read(const hostmoe_backend_options* given);
LayerOptions read(const hostmoe_layer_options* given);
std::optional<Activation> read(const hostmoe_activation* given);
Experts read(const hostmoe_experts* given);

// Without `stream_options`, the batch may have none of them.
Batch read(const hostmoe_batch* given, StreamCallOptions* stream_options = nullptr);

}  // namespace hostmoe::c_api
