// Finds a setting in config.json, wherever the model's family keeps it.
#pragma once

#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/errors.hpp"
#include "checkpoint/hub/config.hpp"

namespace hostmoe::checkpoint {

using nlohmann::json;

// Null if there is none.
inline const json& member(const json& object, std::string_view key) {
  static const json kNull;
  const auto found = object.find(std::string(key));
  return found != object.end() ? *found : kNull;
}

// A model with images nests its language model's settings. Those win.
class Settings {
 public:
  explicit Settings(const json& top) : top_(top) {}

  [[nodiscard]] const json* find(std::string_view key) const {
    for (const json* level : {&member(member(top_, "thinker_config"), "text_config"), &member(top_, "text_config"),
                              &member(top_, "llm_config"), &top_}) {
      if (level->contains(std::string(key))) return &member(*level, key);
    }
    return nullptr;
  }

  // It is null if there is none.
  [[nodiscard]] const json& value(std::string_view key) const {
    const json* found = find(key);
    return found != nullptr ? *found : member(top_, key);
  }

  // That of a model with images may stand at either level.
  [[nodiscard]] const json& quantization() const {
    return value("quantization_config").is_null() ? member(top_, "quantization_config") : value("quantization_config");
  }

  [[nodiscard]] std::optional<std::string> text(std::string_view key) const {
    const json* given = find(key);
    if (given == nullptr || given->is_null()) return std::nullopt;
    if (!given->is_string()) throw bad_file("{} must be a string", key);
    return given->get<std::string>();
  }

  [[nodiscard]] std::optional<bool> flag(std::string_view key) const {
    const json* given = find(key);
    if (given == nullptr || given->is_null()) return std::nullopt;
    if (!given->is_boolean() && !given->is_number()) throw bad_file("{} must be true or false", key);
    return *given != false && *given != 0;
  }

  // Under the first of the keys that has a positive one.
  [[nodiscard]] std::optional<int> count(std::initializer_list<std::string_view> keys) const {
    for (const std::string_view key : keys) {
      const json* given = find(key);
      if (given != nullptr && given->is_string()) throw bad_file("{} must be a number, not a string", key);
      if (given != nullptr && as_count(*given) > 0) return as_count(*given);
    }
    return std::nullopt;
  }

  // Under the first of the keys that is there.
  [[nodiscard]] Constant constant(std::initializer_list<std::string_view> keys) const {
    for (const std::string_view key : keys) {
      if (const json* given = find(key)) return as_constant(*given);
    }
    return std::nullopt;
  }

  static double as_constant(const json& value) {
    return value.is_null() ? 0 : value.is_number() ? value.get<double>() : NAN;
  }

  // 0 for anything else.
  static int as_count(const json& value) {
    const double number = value.is_number() ? value.get<double>() : 0;
    return number >= 1 && number <= INT_MAX && number == std::floor(number) ? static_cast<int>(number) : 0;
  }

 private:
  const json& top_;
};

}  // namespace hostmoe::checkpoint
