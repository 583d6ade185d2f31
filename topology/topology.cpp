#include "topology/topology.hpp"

#include <hwloc.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <new>
#include <span>
#include <tuple>

#include "base/errors.hpp"
#include "topology/id_list.hpp"
#include "topology/paging.hpp"

// Null in a process without OpenMP.
extern "C" {
[[gnu::weak]] int omp_get_num_places();
[[gnu::weak]] int omp_get_place_num_procs(int place);
[[gnu::weak]] void omp_get_place_proc_ids(int place, int* ids);
}

namespace hostmoe::topology {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, void (*)(hwloc_bitmap_t)>;

Bitmap make_bitmap() {
  Bitmap bitmap(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  if (!bitmap) throw std::bad_alloc();
  return bitmap;
}

Bitmap bitmap_of(const std::vector<int>& indices) {
  Bitmap bitmap = make_bitmap();
  for (const int index : indices) hwloc_bitmap_set(bitmap.get(), static_cast<unsigned>(index));
  return bitmap;
}

std::error_code status_of(int result) {
  return result == 0 ? std::error_code() : std::error_code(errno, std::generic_category());
}

// hwloc takes time by the square of the CPUs. Each level ends in its arity, and attributes are in brackets.
void check_synthetic_size(const std::string& description) {
  constexpr double kMostCpus = 8192;  // Linux supports no more.
  double cpus = 1;
  int depth = 0;
  for (std::size_t at = 0; at < description.size(); ++at) {
    const char letter = description[at];
    depth += letter == '(' || letter == '[' ? 1 : letter == ')' || letter == ']' ? -1 : 0;
    if (depth == 0 && (at == 0 || description[at - 1] == ':' || description[at - 1] == ' ') && letter != ' ')
      cpus *= std::max(static_cast<double>(std::strtoull(&description[at], nullptr, 0)), 1.0);
  }
  if (cpus > kMostCpus)
    throw invalid_argument("topology '{}' has {:.0f} CPUs; the limit is {}", description, cpus, kMostCpus);
}

void load(hwloc_topology_t handle, const std::string& description) {
  std::error_code ignored;
  if (description.empty()) {
    // Without this flag, discovery moves the caller's thread from CPU to CPU.
    hwloc_topology_set_flags(handle, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    if (const auto error = status_of(hwloc_topology_load(handle)))
      throw other_error("hwloc cannot discover this machine: {}", error.message());
  } else if (std::filesystem::exists(description, ignored)) {
    if (hwloc_topology_set_xml(handle, description.c_str()) != 0 || hwloc_topology_load(handle) != 0)
      throw invalid_argument("{}: not an XML topology that this hwloc can read", description);
  } else if (check_synthetic_size(description);
             hwloc_topology_set_synthetic(handle, description.c_str()) != 0 || hwloc_topology_load(handle) != 0) {
    throw invalid_argument(
        "topology '{}' is neither a file nor a synthetic description such as "
        "'pack:2 [numa] core:8 pu:2'",
        description);
  }
}

// A thread's first call of LLVM's or Intel's OpenMP replaces its affinity, and this thread is the program's.
int count_openmp_places(hwloc_topology_t handle) {
  if (omp_get_num_places == nullptr) return 0;
  const Bitmap before = make_bitmap();
  const Bitmap after = make_bitmap();
  hwloc_get_cpubind(handle, before.get(), HWLOC_CPUBIND_THREAD);
  const int places = omp_get_num_places();
  hwloc_get_cpubind(handle, after.get(), HWLOC_CPUBIND_THREAD);
  if (hwloc_bitmap_isequal(before.get(), after.get()) == 0)
    hwloc_set_cpubind(handle, before.get(), HWLOC_CPUBIND_THREAD);
  return places;
}

// Under OMP_PROC_BIND, merely loading GCC's OpenMP runtime, as oneDNN does, confines the process to the first of
// OpenMP's places. The places are cut from what it had before.
void undo_openmp_binding(hwloc_topology_t handle, hwloc_bitmap_t allowed) {
  const int places = count_openmp_places(handle);
  const Bitmap first_thread = make_bitmap();
  if (places == 0 || hwloc_get_proc_cpubind(handle, getpid(), first_thread.get(), HWLOC_CPUBIND_THREAD) != 0) return;
  for (int place = 0; place < places; ++place) {
    std::vector<int> cpus(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cpus.data());
    if (place == 0 && hwloc_bitmap_isequal(bitmap_of(cpus).get(), first_thread.get()) == 0) return;
    hwloc_bitmap_or(allowed, allowed, bitmap_of(cpus).get());
  }
}

// hwloc can do this too, but gives up if the list of threads keeps changing. Here a thread that has gone is passed
// over.
void add_affinities_of_all_threads(hwloc_topology_t handle, hwloc_bitmap_t allowed) {
  const Bitmap cpus = make_bitmap();
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end; task != end; task.increment(error)) {
    if (hwloc_get_proc_cpubind(handle, std::stoi(task->path().filename()), cpus.get(), HWLOC_CPUBIND_THREAD) == 0)
      hwloc_bitmap_or(allowed, allowed, cpus.get());
  }
}

// hwloc applies the cgroup's cpuset by itself, but not the process's affinity.
Bitmap allowed_cpus(hwloc_topology_t handle) {
  Bitmap allowed = make_bitmap();
  if (hwloc_topology_is_thissystem(handle) == 0 ||
      hwloc_get_cpubind(handle, allowed.get(), HWLOC_CPUBIND_THREAD) != 0) {
    hwloc_bitmap_fill(allowed.get());
  } else {
    add_affinities_of_all_threads(handle, allowed.get());
    undo_openmp_binding(handle, allowed.get());
  }
  hwloc_bitmap_and(allowed.get(), allowed.get(), hwloc_topology_get_allowed_cpuset(handle));
  return allowed;
}

// Several nodes can claim a CPU: DRAM and beside it HBM, CXL or GPU memory. Plain memory of the narrowest scope wins,
// and among equals the lowest index, since firmware lists the nodes that have CPUs first.
std::optional<int> nearest_node(hwloc_topology_t handle, unsigned cpu) {
  const auto rank = [](hwloc_obj_t node) {
    const bool special = node->subtype != nullptr && std::string_view(node->subtype) != "DRAM";
    return std::tuple(special, hwloc_bitmap_weight(node->cpuset), node->os_index);
  };
  hwloc_obj_t best = nullptr;
  hwloc_obj_t node = nullptr;
  while ((node = hwloc_get_next_obj_by_type(handle, HWLOC_OBJ_NUMANODE, node)) != nullptr) {
    if (hwloc_bitmap_isset(node->cpuset, cpu) != 0 && (best == nullptr || rank(node) < rank(best))) best = node;
  }
  return best != nullptr ? std::optional(static_cast<int>(best->os_index)) : std::nullopt;
}

// What hwloc knows of a CPU's kind, or an empty string.
std::string kind_info(hwloc_topology_t handle, int kind, std::string_view name) {
  unsigned count = 0;
  hwloc_info_s* infos = nullptr;
  if (kind < 0 || hwloc_cpukinds_get_info(handle, kind, nullptr, nullptr, &count, &infos, 0) != 0) return {};
  for (const hwloc_info_s& info : std::span(infos, count)) {
    if (info.name == name) return info.value;
  }
  return {};
}

// hwloc also makes a kind of the cores that turbo a few percent higher, so its ranking alone would mislead.
bool is_slow(hwloc_topology_t handle, hwloc_obj_t cpu) {
  constexpr double kSlowShare = 0.8;
  const int own = hwloc_cpukinds_get_by_cpuset(handle, cpu->cpuset, 0);
  for (int other = 0; other < hwloc_cpukinds_get_nr(handle, 0); ++other) {
    if (kind_info(handle, own, "CoreType") == "IntelAtom" && kind_info(handle, other, "CoreType") == "IntelCore") {
      return true;
    }
    for (const char* measure : {"LinuxCapacity", "FrequencyMaxMHz"}) {
      const auto value = [&](int kind) { return std::strtod(kind_info(handle, kind, measure).c_str(), nullptr); };
      if (value(own) > 0 && value(own) < kSlowShare * value(other)) return true;
    }
  }
  return false;
}

// On Intel's hybrid CPUs, and only there, Linux lists the performance cores for perf. Before version 2.10, hwloc learns
// them only by moving the caller from CPU to CPU, which we forbid.
void mark_atom_cores(std::vector<Core>& cores, const std::filesystem::path& root) {
  std::string list;
  if (!(std::ifstream(root / "sys/devices/cpu_core/cpus") >> list)) return;
  const std::vector<int> fast = parse_ids(list);
  for (Core& core : cores) core.slow = core.slow || std::ranges::count(fast, core.cpus.front()) == 0;
}

// The complete sets count the CPUs that a cgroup hides too, since whoever runs there uses the same cache.
std::optional<std::size_t> l2_share(hwloc_topology_t handle, hwloc_obj_t core) {
  hwloc_obj_t cache = hwloc_get_ancestor_obj_by_type(handle, HWLOC_OBJ_L2CACHE, core);
  if (cache == nullptr || cache->attr->cache.size == 0) return std::nullopt;
  return cache->attr->cache.size * hwloc_bitmap_weight(core->complete_cpuset) /
         hwloc_bitmap_weight(cache->complete_cpuset);
}

std::vector<Core> find_cores(hwloc_topology_t handle) {
  const Bitmap allowed = allowed_cpus(handle);
  std::vector<Core> cores;
  hwloc_obj_t previous_core = nullptr;
  hwloc_obj_t cpu = nullptr;
  while ((cpu = hwloc_get_next_obj_by_type(handle, HWLOC_OBJ_PU, cpu)) != nullptr) {
    if (hwloc_bitmap_isset(allowed.get(), cpu->os_index) == 0) continue;
    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(handle, HWLOC_OBJ_CORE, cpu);
    if (core == nullptr || core != previous_core) {
      hwloc_obj_t cache = hwloc_get_ancestor_obj_by_type(handle, HWLOC_OBJ_L3CACHE, cpu);
      cores.push_back({.cpus = {},
                       .node = nearest_node(handle, cpu->os_index),
                       .cache_domain = cache != nullptr ? static_cast<int>(cache->logical_index) : -1,
                       .slow = is_slow(handle, cpu),
                       .l2_bytes = l2_share(handle, core != nullptr ? core : cpu),
                       .l3_bytes = cache != nullptr ? cache->attr->cache.size : 0});
    }
    cores.back().cpus.push_back(static_cast<int>(cpu->os_index));
    previous_core = core;
  }
  return cores;
}

}  // namespace

Topology::Topology(const std::string& description, const std::filesystem::path& root)
    : handle_(nullptr, hwloc_topology_destroy) {
  hwloc_topology_t handle = nullptr;
  if (hwloc_topology_init(&handle) != 0) throw std::bad_alloc();
  handle_.reset(handle);
  load(handle, description);
  cores_ = find_cores(handle);
  if (is_this_machine()) mark_atom_cores(cores_, root);
  if (cores_.empty()) throw other_error("the topology has no CPU that this process may use");
}

std::size_t Topology::cache_bytes() const {
  std::size_t bytes = 0;
  for (const hwloc_obj_type_t level : {HWLOC_OBJ_L2CACHE, HWLOC_OBJ_L3CACHE}) {
    hwloc_obj_t cache = nullptr;
    while ((cache = hwloc_get_next_obj_by_type(handle_.get(), level, cache)) != nullptr)
      bytes += cache->attr->cache.size;
  }
  return bytes;
}

bool Topology::is_this_machine() const { return hwloc_topology_is_thissystem(handle_.get()) != 0; }

std::error_code Topology::confine_this_thread(const std::vector<int>& cpus) const {
  return status_of(hwloc_set_cpubind(handle_.get(), bitmap_of(cpus).get(), HWLOC_CPUBIND_THREAD));
}

std::error_code Topology::bind_memory(void* address, std::size_t bytes, int node) const {
  return status_of(hwloc_set_area_membind(handle_.get(), address, bytes, bitmap_of({node}).get(), HWLOC_MEMBIND_BIND,
                                          HWLOC_MEMBIND_BYNODESET));
}

// Strict binding is what makes the kernel reclaim on the node. It lasts only for the move, which fails gracefully when
// the node is full, whereas a page fault under it would have the process killed.
void Topology::move_memory(void* address, std::size_t bytes, int node) const {
  hwloc_set_area_membind(handle_.get(), address, bytes, bitmap_of({node}).get(), HWLOC_MEMBIND_BIND,
                         HWLOC_MEMBIND_BYNODESET | HWLOC_MEMBIND_MIGRATE | HWLOC_MEMBIND_STRICT);
  (void)bind_memory(address, bytes, node);
}

bool Topology::has_several_nodes() const {
  return hwloc_bitmap_weight(hwloc_topology_get_complete_nodeset(handle_.get())) > 1;
}

bool Topology::can_locate_memory() const {
  const std::byte on_the_stack{};
  return !has_several_nodes() || node_of_page(&on_the_stack).has_value();
}

double Topology::remote_share(const std::byte* address, std::size_t bytes, int node) const {
  if (!has_several_nodes()) return 0;
  constexpr std::size_t kMostSamples = 512;  // They take about a millisecond, and find a spill of half a percent.
  const std::size_t samples = std::min(kMostSamples, bytes / static_cast<std::size_t>(sysconf(_SC_PAGESIZE)));
  double share = 0;
  for (std::size_t sample = 0; sample < samples; ++sample) {
    // A page that has never been written is nowhere.
    if (node_of_page(address + bytes / samples * sample).value_or(node) != node)
      share += 1.0 / static_cast<double>(samples);
  }
  return share;
}

}  // namespace hostmoe::topology
