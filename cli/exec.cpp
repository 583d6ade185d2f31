#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "cli/commands.hpp"
#include "cli/preloading.hpp"
#include "kernels/dispatch.hpp"
#include "settings/environment.hpp"

namespace hostmoe::cli {
namespace {

// These are the statuses of a shell.
constexpr int kCannotRun = 126;
constexpr int kNotFound = 127;

// Under OMP_PROC_BIND or GOMP_CPU_AFFINITY, libgomp's constructor confines this process to one core, and the program
// would inherit that. Only the functions in .preinit_array run before the libraries' constructors.
std::array<cpu_set_t, 8> first_affinity;  // Together they have room for the 8,192 CPUs that Linux supports.

void remember_affinity() { sched_getaffinity(0, sizeof first_affinity, first_affinity.data()); }

[[gnu::used, gnu::section(".preinit_array")]] void (*const kBeforeConstructors)() = remember_affinity;

// The plug-in would find a bad value only as a model loads. Which CPUs exist is left to it, since the program may be
// one such as numactl.
void check_settings() {
  for (const settings::Setting& row : settings::kTable) settings::read(row.name);
  if (settings::read("HOSTMOE_ISA")) kernels::select_tier("");
}

bool is_runnable(const std::filesystem::path& file) {
  std::error_code ignored;
  return is_regular_file(file, ignored) && access(file.c_str(), X_OK) == 0;
}

// Returns the file that execvp would run, or an empty path. The C library has no function that only searches.
std::filesystem::path find_program(std::string_view name) {
  if (name.find('/') != std::string_view::npos) return is_runnable(name) ? name : "";
  const std::string folders = settings::read_foreign("PATH").value_or("/bin:/usr/bin");
  for (std::size_t begin = 0, end = 0; begin <= folders.size(); begin = end + 1) {
    end = std::min(folders.find(':', begin), folders.size());
    std::filesystem::path file = std::filesystem::path(folders.substr(begin, end - begin)) / name;
    if (is_runnable(file)) return file;
  }
  return {};
}

void put_first_in_preload(const std::filesystem::path& library) {
  const std::string others = settings::read_foreign("LD_PRELOAD").value_or("");
  const std::string list = library.native() + (others.empty() ? "" : ":") + others;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): this command starts no thread
  if (setenv("LD_PRELOAD", list.c_str(), 1) != 0) throw std::bad_alloc();
}

}  // namespace

void restore_affinity() {
  decltype(first_affinity) now{};
  sched_getaffinity(0, sizeof now, now.data());
  if (!CPU_EQUAL_S(sizeof now, now.data(), first_affinity.data()))
    sched_setaffinity(0, sizeof first_affinity, first_affinity.data());
}

char** program_to_exec(int argc, char** argv) {
  if (argc < 3 || std::string_view(argv[1]) != "exec") return nullptr;
  if (std::string_view(argv[2]) == "--") return argc > 3 ? argv + 3 : nullptr;
  return argv[2][0] == '-' ? nullptr : argv + 2;
}

int exec_with_plugin(char** command) {
  check_settings();
  const std::filesystem::path program = find_program(command[0]);
  const std::optional<std::string> obstacle = obstacle_to_preloading(program);
  if (obstacle) fmt::print(stderr, "hostmoe: off, because {} {}\n", program.native(), *obstacle);
  // A static program ignores the variable, but it may be a launcher whose children do not.
  if (!obstacle || is_static(program)) put_first_in_preload(preload_library());
  restore_affinity();
  // execvp takes whatever Linux cannot run for a shell script, even a program for another architecture.
  if (is_elf(program)) {
    execv(program.c_str(), command);
  } else {
    execvp(command[0], command);
  }
  const int error = errno;
  fmt::print(stderr, "hostmoe: cannot run '{}': {}\n", command[0], std::generic_category().message(error));
  return error == ENOENT ? kNotFound : kCannotRun;
}

void add_exec_command(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("exec", "Run a program that uses llama.cpp, with hostmoe for its experts");
  const CLI::Option* print =
      command.add_flag("--print-library")->description("Print the path for LD_PRELOAD, and run nothing");
  command.footer("To run a program: hostmoe exec [--] PROGRAM [ARGUMENT]...");
  command.callback([print] {
    if (print->count() == 0) throw CLI::RequiredError("A program, as in `hostmoe exec -- llama-server -m MODEL`,");
    fmt::print("{}\n", preload_library().native());
  });
}

}  // namespace hostmoe::cli
