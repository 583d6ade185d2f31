/// @mainpage
/// In C++, include hostmoe/hostmoe.hpp, and begin with hostmoe::Backend, which loads a hostmoe::Layer from a
/// hostmoe::Checkpoint or from your own hostmoe::Experts. Failures are hostmoe::Error exceptions. In C, include
/// hostmoe.h.
#pragma once

#include "hostmoe/require_cxx20.hpp"

#include "hostmoe/backend.hpp"
#include "hostmoe/backend_info.hpp"
#include "hostmoe/batch.hpp"
#include "hostmoe/checkpoint.hpp"
#include "hostmoe/counters.hpp"
#include "hostmoe/crew.hpp"
#include "hostmoe/error.hpp"
#include "hostmoe/gpu_tier.hpp"
#include "hostmoe/layer.hpp"
#include "hostmoe/matrices.hpp"
#include "hostmoe/matrix_copy.hpp"
#include "hostmoe/options.hpp"
#include "hostmoe/stream.hpp"
#include "hostmoe/task_queue.hpp"
#include "hostmoe/weights.hpp"
