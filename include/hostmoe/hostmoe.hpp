#pragma once

#include "hostmoe/backend.hpp"
#include "hostmoe/batch.hpp"
#include "hostmoe/checkpoint.hpp"
#include "hostmoe/error.hpp"
#include "hostmoe/layer.hpp"
#include "hostmoe/matrices.hpp"
#include "hostmoe/stream.hpp"
#include "hostmoe/task_queue.hpp"
#include "hostmoe/weights.hpp"
