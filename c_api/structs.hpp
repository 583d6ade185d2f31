// Turns the C interface's structs into the C++ ones. Each function throws Error, naming the field at fault.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "hostmoe/hostmoe.h"
#include "hostmoe/hostmoe.hpp"

namespace hostmoe::c_api {

template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(ErrorKind::invalid_argument, std::string(name) + " is NULL");
  return pointer;
}

template <class T>
std::span<T> array(T* first, std::size_t count, const char* name) {
  return {count > 0 ? required(first, name) : nullptr, count};
}

BackendOptions read(const hostmoe_backend_options* given);
LayerOptions read(const hostmoe_layer_options* given);
std::optional<Activation> read(const hostmoe_activation* given);
Experts read(const hostmoe_experts* given);

// Without `stream_options`, the batch may have none of them.
Batch read(const hostmoe_batch* given, StreamCallOptions* stream_options = nullptr);

std::vector<MatrixCopy> read(const hostmoe_matrix_copy* given, std::size_t count);

// Writes those fields that the program's struct has.
void write(const Counters& counters, hostmoe_counters* given);

}  // namespace hostmoe::c_api
