#pragma once

#include "hostmoe/backend.hpp"
#include "hostmoe/batch.hpp"
#include "hostmoe/checkpoint.hpp"
#include "hostmoe/counters.hpp"
#include "hostmoe/error.hpp"
#include "hostmoe/layer.hpp"
#include "hostmoe/matrices.hpp"
#include "hostmoe/matrix_copy.hpp"
#include "hostmoe/stream.hpp"
#include "hostmoe/task_queue.hpp"
#include "hostmoe/weights.hpp"
