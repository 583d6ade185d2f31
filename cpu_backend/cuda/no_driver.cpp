#include "cpu_backend/cuda/driver.hpp"
#include "hostmoe/error.hpp"

namespace hostmoe::cuda {

std::unique_ptr<Driver> Driver::open() {
  throw Error(ErrorKind::unsupported, "CUDA is not available: this hostmoe was built without the CUDA Toolkit");
}

}  // namespace hostmoe::cuda
