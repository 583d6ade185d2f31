#include "cli/preloading.hpp"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <link.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <vector>

#include "base/errors.hpp"
#include "hostmoe/hostmoe.h"
#include "settings/environment.hpp"

namespace hostmoe::cli {
namespace {

// In every layout the plug-in lies beside libhostmoe, and the loader has found that already.
Dl_info loaded_library() {
  Dl_info library{};
  if (dladdr(hostmoe_version(), &library) == 0) throw other_error("cannot tell where libhostmoe is");
  return library;
}

// The loader splits LD_PRELOAD at spaces and colons, expands names such as $LIB in it, and has no way to escape them.
bool fits_in_preload(const std::filesystem::path& path) {
  return path.is_absolute() && path.native().find_first_of(" :$") == std::string::npos;
}

// The links must outlive this process, because the program's children inherit LD_PRELOAD. So /tmp, which may be swept,
// comes last.
std::vector<std::filesystem::path> places_for_links() {
  std::vector<std::filesystem::path> places;
  if (const auto cache = settings::read_foreign("XDG_CACHE_HOME")) places.emplace_back(*cache);
  if (const auto home = settings::read_foreign("HOME")) places.push_back(std::filesystem::path(*home) / ".cache");
  places.emplace_back("/tmp");
  return places;
}

// Whoever can write to this folder chooses code that the program will run.
bool make_private_folder(const std::filesystem::path& folder) {
  mkdir(folder.parent_path().c_str(), S_IRWXU);
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status {};
  return lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

std::filesystem::path link_that_fits(const std::filesystem::path& folder) {
  for (const std::filesystem::path& place : places_for_links()) {
    const std::filesystem::path links = place / fmt::format("hostmoe-links-{}", geteuid());
    if (!fits_in_preload(links) || !make_private_folder(links)) continue;
    std::filesystem::path link = links / fmt::format("{:016x}", hash_value(folder));
    std::error_code ignored;  // An earlier run may have made the link.
    create_directory_symlink(folder, link, ignored);
    if (read_symlink(link, ignored) == folder) return link;
  }
  throw other_error(
      "LD_PRELOAD cannot hold the path '{}', and no link to it can be made: set XDG_CACHE_HOME to a "
      "folder of yours whose path has no space, colon or dollar sign",
      folder.native());
}

// Two structs of <elf.h> are all that is read here, which does not pay for libelf.
template <class T>
std::optional<T> read_at(std::ifstream& file, std::uint64_t offset) {
  T value{};
  file.seekg(static_cast<std::streamoff>(offset)).read(reinterpret_cast<char*>(&value), sizeof value);
  return file ? std::optional(value) : std::nullopt;
}

std::optional<ElfW(Ehdr)> read_elf_header(std::ifstream& file) {
  const auto header = read_at<ElfW(Ehdr)>(file, 0);
  return header && std::memcmp(header->e_ident, ELFMAG, SELFMAG) == 0 ? header : std::nullopt;
}

bool has_our_architecture(const ElfW(Ehdr) & header) {
  const auto& ours = *static_cast<const ElfW(Ehdr)*>(loaded_library().dli_fbase);
  return header.e_machine == ours.e_machine && header.e_ident[EI_CLASS] == ours.e_ident[EI_CLASS] &&
         header.e_ident[EI_DATA] == ours.e_ident[EI_DATA];
}

// Returns the dynamic loader that the program asks for, or an empty path if it is static.
std::filesystem::path read_loader(std::ifstream& file, const ElfW(Ehdr) & header) {
  std::string loader;
  for (std::uint64_t index = 0; index < header.e_phnum; ++index) {
    const auto segment = read_at<ElfW(Phdr)>(file, header.e_phoff + index * header.e_phentsize);
    if (segment && segment->p_type == PT_INTERP)
      std::getline(file.seekg(static_cast<std::streamoff>(segment->p_offset)), loader, '\0');
  }
  return loader;
}

// The loader then ignores paths in LD_PRELOAD: see "Secure-execution mode" in ld.so(8).
bool gains_privileges(const std::filesystem::path& program) {
  struct stat file {};
  struct statvfs mount {};
  if (stat(program.c_str(), &file) != 0 || statvfs(program.c_str(), &mount) != 0) return false;
  if ((mount.f_flag & ST_NOSUID) != 0) return false;
  if (getuid() != 0 && getxattr(program.c_str(), "security.capability", nullptr, 0) > 0) return true;
  if (prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1) return false;
  const bool sets_user = (file.st_mode & S_ISUID) != 0;
  const bool sets_group = (file.st_mode & S_ISGID) != 0 && (file.st_mode & S_IXGRP) != 0;
  return (sets_user && file.st_uid != getuid()) || (sets_group && file.st_gid != getgid());
}

}  // namespace

std::filesystem::path library_folder() { return std::filesystem::canonical(loaded_library().dli_fname).parent_path(); }

std::filesystem::path preload_library() {
  constexpr const char* kName = "libhostmoe-llama.so";
  const std::filesystem::path folder = library_folder();
  if (!exists(folder / kName)) throw other_error("{} is missing from {}", kName, folder.native());
  return (fits_in_preload(folder) ? folder : link_that_fits(folder)) / kName;
}

bool is_elf(const std::filesystem::path& program) {
  std::ifstream file(program, std::ios::binary);
  return read_elf_header(file).has_value();
}

bool is_static(const std::filesystem::path& program) {
  std::ifstream file(program, std::ios::binary);
  const auto header = read_elf_header(file);
  return header && has_our_architecture(*header) && read_loader(file, *header).empty();
}

std::optional<std::string> obstacle_to_preloading(const std::filesystem::path& program) {
  std::ifstream file(program, std::ios::binary);
  const auto header = read_elf_header(file);
  // A program may be executable without being readable. Linux ignores a script's privileges.
  if ((header || !file.is_open()) && gains_privileges(program))
    return "is setuid or setgid, or has file capabilities; run a copy without them, or put `hostmoe exec` after it";
  if (!header) return std::nullopt;
  if (!has_our_architecture(*header))
    return "is for another architecture; use a llama.cpp and a hostmoe that are built for the same one";
  const std::filesystem::path loader = read_loader(file, *header);
  // The loader can itself be run as a program, and looks like a static one.
  if (loader.filename() == LD_SO || program.filename() == LD_SO) return std::nullopt;
  return fmt::format("{}; use a llama.cpp built with {}shared libraries, such as its release archives",
                     loader.empty() ? "is statically linked" : "uses another C library, through " + loader.native(),
                     loader.empty() ? "" : "glibc and ");
}

}  // namespace hostmoe::cli
