#pragma once

#include <stdexcept>

#include "hostmoe/export.h"

namespace hostmoe {

/// Thrown for bad arguments, bad files and anything that hostmoe cannot do. The message names the cause.
class HOSTMOE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace hostmoe
