#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/gguf/header.hpp"
#include "hostmoe/weights.hpp"

namespace hostmoe::test {

// Writes GGUF files without checking them, so that tests can make bad ones too.
struct GgufBuilder {
  struct Tensor {
    std::vector<std::uint64_t> shape;
    std::uint32_t type;
    std::span<const std::byte> data;
  };

  std::uint32_t version = 3;
  std::map<std::string, std::string> strings = {{"general.architecture", "qwen3moe"}};
  std::map<std::string, std::uint32_t> numbers = {{"qwen3moe.expert_used_count", 2}};
  std::map<std::string, Tensor> tensors;

  static std::uint32_t type_of(Format format) {
    for (std::uint32_t type = 0; type < checkpoint::kGgmlTypes; ++type) {
      if (find_format(checkpoint::ggml_type_name(type)) == format) return type;
    }
    return UINT32_MAX;
  }

  void add_layer(int layer, const Experts& experts) {
    const auto add = [&](const char* role, const Projection& projection, std::uint64_t columns, std::uint64_t rows) {
      tensors["blk." + std::to_string(layer) + ".ffn_" + role + "_exps.weight"] = {
          {columns, rows, static_cast<std::uint64_t>(experts.count)}, type_of(projection.format), projection.data};
    };
    add("gate", experts.gate, experts.hidden_size, experts.intermediate_size);
    add("up", experts.up, experts.hidden_size, experts.intermediate_size);
    add("down", experts.down, experts.intermediate_size, experts.hidden_size);
  }

  [[nodiscard]] std::string header() const {
    std::string out = "GGUF";
    const auto put = [&out](auto value) { out.append(reinterpret_cast<const char*>(&value), sizeof value); };
    const auto put_text = [&](const std::string& text) {
      put(std::uint64_t{text.size()});
      out += text;
    };
    put(version);
    put(std::uint64_t{tensors.size()});
    put(std::uint64_t{strings.size() + numbers.size()});
    for (const auto& entry : strings) {
      put_text(entry.first);
      put(std::uint32_t{8});
      put_text(entry.second);
    }
    for (const auto& entry : numbers) {
      put_text(entry.first);
      put(std::uint32_t{4});
      put(entry.second);
    }
    std::uint64_t offset = 0;
    for (const auto& entry : tensors) {
      put_text(entry.first);
      put(static_cast<std::uint32_t>(entry.second.shape.size()));
      for (const std::uint64_t size : entry.second.shape) put(size);
      put(entry.second.type);
      put(offset);
      offset += entry.second.data.size() + padding(entry.second.data.size()).size();
    }
    return out + padding(out.size());
  }

  void write(const std::filesystem::path& path) const {
    std::ofstream out(path, std::ios::binary);
    write(out);
  }

  void write(std::ostream& out) const {
    out << header();
    for (const auto& entry : tensors) {
      const std::span<const std::byte> data = entry.second.data;
      out << std::string_view(reinterpret_cast<const char*>(data.data()), data.size()) << padding(data.size());
    }
  }

  static std::string padding(std::size_t size) { return std::string(-size % 32, '\0'); }
};

}  // namespace hostmoe::test
