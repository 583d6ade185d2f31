#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <stdexcept>
#include <string>

#include "hostmoe/export.h"

namespace hostmoe {

/// What a program can branch on; a message's text may change. A later release may add kinds, and may give one of them
/// to a failure that is `other` today.
enum class ErrorKind {
  other,
  invalid_argument,      ///< The call is wrong in itself, or wrong for the state of its object.
  bad_file,              ///< A file is missing, unreadable, malformed, or at odds with the others.
  unsupported,           ///< The file or the request may be sound, but this release or this machine cannot run it.
  unknown_architecture,  ///< A checkpoint names one that hostmoe does not know. It can run with a stated activation.
  out_of_memory,         ///< A layer does not fit, or a mapping was refused. A failed `new` stays std::bad_alloc.
  shut_down,  ///< The backend has been shut down, or its workers stayed in the parent of this forked process.
  cancelled,  ///< By Future::cancel or Backend::cancel_and_shut_down. The output is unspecified.
};

/// Thrown for bad arguments, bad files and anything that hostmoe cannot do. The message names the cause.
class HOSTMOE_API Error : public std::runtime_error {
 public:
  Error(ErrorKind error_kind, const std::string& message) : std::runtime_error(message), kind_(error_kind) {}

  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace hostmoe
