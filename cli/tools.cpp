// Two commands only start other programs and read their answers. They are scripts that need nothing but Python's own
// library, and are installed beside ours.
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "base/errors.hpp"
#include "cli/commands.hpp"
#include "cli/preloading.hpp"

namespace hostmoe::cli {
namespace {

struct Tool {
  const char* command;
  const char* script;
  const char* description;
};

constexpr std::array kTools = {
    Tool{"compare", "compare.py", "Time your model in your llama.cpp, with and without hostmoe"},
    Tool{"profile-idle", "profile_idle.py", "Show what each thread of an idle process does"},
};

}  // namespace

void add_tool_commands(CLI::App& app) {
  for (const Tool& tool : kTools) app.add_subcommand(tool.command, tool.description);
}

void become_tool_if_named(int argc, char** argv) {
  const auto is_named = [&](const Tool& tool) { return argc > 1 && std::string_view(argv[1]) == tool.command; };
  const auto* tool = std::ranges::find_if(kTools, is_named);
  if (tool == kTools.end()) return;
  // With -I, Python ignores the user's own modules and variables. The script's first argument is this program.
  std::array<std::string, 4> start = {"python3", "-I", library_folder() / "hostmoe-tools" / tool->script,
                                      std::filesystem::read_symlink("/proc/self/exe")};
  std::vector<char*> words;
  for (std::string& word : start) words.push_back(word.data());
  words.insert(words.end(), argv + 2, argv + argc + 1);
  restore_affinity();
  execvp(words[0], words.data());
  throw other_error("{} needs python3, 3.8 or later, which cannot be run: {}", tool->command,
                    std::generic_category().message(errno));
}

}  // namespace hostmoe::cli
