#include "checkpoint/families.hpp"

#include <fmt/format.h>

#include <string>

#include "hostmoe/error.hpp"
#include "io/file.hpp"

namespace hostmoe::checkpoint {

const Family* find_family(FamilyNames names, std::string_view architecture) {
  if (architecture.empty() || architecture.find(' ') != std::string_view::npos) return nullptr;
  for (const Family& family : kFamilies) {
    if (fmt::format(" {} ", family.*names).find(fmt::format(" {} ", architecture)) != std::string::npos) return &family;
  }
  return nullptr;
}

void refuse_architecture(FamilyNames names, std::string_view key, std::string_view architecture) {
  std::string known;
  for (const Family& family : kFamilies) {
    if (!(family.*names).empty()) known += fmt::format(" {}", family.*names);
  }
  throw Error(
      architecture.empty() ? ErrorKind::unsupported : ErrorKind::unknown_architecture,
      fmt::format("{}, so the experts' activation must be stated (known:{})",
                  architecture.empty() ? fmt::format("{} is missing", key)
                                       : fmt::format("architecture '{}' is unknown", io::printable(architecture)),
                  known));
}

}  // namespace hostmoe::checkpoint
