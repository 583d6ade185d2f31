// The model that a user asks about: files that may be unfinished, or a preset.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "advice/survey.hpp"

namespace hostmoe::advice {

// What its figures come from. Only the first two give the size of the backbone exactly.
enum class Basis { files, headers, settings, preset };

struct Subject {
  Basis basis = Basis::files;
  bool is_gguf = false;
  Survey survey{};
  checkpoint::Backbone backbone{};

  // A runtime takes the model by this name. It is empty if the file is yet to be chosen.
  std::string path{};
  std::vector<std::filesystem::path> files{};
  const checkpoint::Family* family = nullptr;  // A preset has none, and neither has an unknown architecture.
};

// `model` is a path or a preset's name. Throws Error if it is neither, or if hostmoe would refuse a layer.
Subject find_subject(const std::string& model, const std::optional<Activation>& activation,
                     const LayerOptions& options);

bool is_gguf_type(Format format);

// The same model as a GGUF file whose experts are in that format. Like llama.cpp's quantizer, it gives rows that are
// no whole number of the format's blocks a format with smaller ones.
Subject as_gguf(const Subject& subject, Format format, const LayerOptions& options);

// The same files, loaded with other options.
Subject with_options(Subject subject, const LayerOptions& options);

}  // namespace hostmoe::advice
