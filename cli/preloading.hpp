// What `hostmoe exec` must know about LD_PRELOAD: which library to name, how to spell it, and where it has no effect.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace hostmoe::cli {

// The folder of libhostmoe, in which the plug-in lies too.
std::filesystem::path library_folder();

// Returns an absolute path of libhostmoe-llama.so that LD_PRELOAD can hold. If the real one has a character that the
// loader treats specially, this makes a link to its folder. Throws Error if the library is missing or no link can be
// made.
std::filesystem::path preload_library();

bool is_elf(const std::filesystem::path& program);

bool is_static(const std::filesystem::path& program);

// Says why the loader would not preload our library into the program, and what to do about it. A script has no
// obstacle, since the programs that it starts are not known.
std::optional<std::string> obstacle_to_preloading(const std::filesystem::path& program);

}  // namespace hostmoe::cli
