#pragma once

#include <string>

namespace hostmoe {

// Changes only ASCII letters. std::tolower follows the program's locale, and in a Turkish one "I" does not become "i".
inline std::string lower_case(std::string text) {
  for (char& letter : text) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return text;
}

}  // namespace hostmoe
