#include "checkpoint/families.hpp"

#include <string>

#include "base/errors.hpp"
#include "io/file.hpp"

namespace hostmoe::checkpoint {

const Family* find_family(FamilyNames names, std::string_view architecture) {
  if (architecture.empty() || architecture.find(' ') != std::string_view::npos) return nullptr;
  for (const Family& family : kFamilies) {
    if (fmt::format(" {} ", family.*names).find(fmt::format(" {} ", architecture)) != std::string::npos) return &family;
  }
  return nullptr;
}

void check_family(const Family* family, std::string_view key, std::string_view architecture) {
  if (architecture.empty()) throw unsupported("{} is missing, so the experts' activation must be stated", key);
  if (family == nullptr) {
    throw Error(ErrorKind::unknown_architecture,
                fmt::format("architecture '{}' is unknown, so the experts' activation must be stated",
                            io::printable(architecture)));
  }
  if (!family->refusal.empty())
    throw unsupported("architecture '{}' is not supported: {}", architecture, family->refusal);
}

// Under the usual names gate's rows come first, except in gpt-oss, which its biases give away.
bool rows_alternate(const Family* family, std::string_view tensor, bool has_bias) {
  const auto is_named = [&](std::string_view part) { return tensor.find(part) != std::string_view::npos; };
  if (family != nullptr && !family->alternating.empty() && is_named(family->alternating)) return true;
  const bool is_in_doubt = family == nullptr ? has_bias || !(is_named("gate_up") || is_named("input_linear"))
                                             : is_named("w13") || (has_bias && !family->alternating.empty());
  if (is_in_doubt) {
    throw unsupported("tensor '{}': {}, its gate and up rows could be halves or alternate", io::printable(tensor),
                      family != nullptr ? "under this name in this architecture"
                      : has_bias        ? "in an unknown architecture with biases"
                                        : "under this name in an unknown architecture");
  }
  return false;
}

}  // namespace hostmoe::checkpoint
