#include "base/errors.hpp"
#include "cpu_backend/cuda/driver.hpp"

namespace hostmoe::cuda {

std::unique_ptr<Driver> Driver::open() {
  throw unsupported("CUDA is not available: this hostmoe was built without the CUDA Toolkit");
}

}  // namespace hostmoe::cuda
