#include "tests/cpu_backend/cuda/simulator/kernel.hpp"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <iterator>
#include <set>
#include <sstream>
#include <string_view>

#include "tests/cpu_backend/cuda/simulator/memory.hpp"
#include "tests/cpu_backend/cuda/simulator/require.hpp"

namespace hostmoe::simulator {
namespace {

// These take the first slots, in this order.
constexpr std::array kSpecialRegisters = {"%ctaid.x", "%ctaid.y", "%nctaid.x", "%ntid.x", "%tid.x"};

std::string without_comments(const std::string& text) {
  std::istringstream lines(text);
  std::string kept;
  for (std::string line; std::getline(lines, line);) kept += line.substr(0, line.find("//")) + '\n';
  return kept;
}

// The opcode says what each operand is, so brackets and commas add nothing.
std::vector<std::string> words_of(std::string text) {
  std::ranges::replace_if(
      text, [](char each) { return std::strchr(",{}[]()+", each) != nullptr; }, ' ');
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

}  // namespace

Kernel::Kernel(const std::string& ptx) {
  for (const char* name : kSpecialRegisters) slot_of(name);
  const std::string text = without_comments(ptx);
  const std::size_t entry = text.find(".entry");
  const std::size_t body = text.find('{');
  require(entry < body && body != std::string::npos, "the module has no kernel");
  const std::vector<std::string> head = words_of(text.substr(entry, body - entry));
  require(std::ranges::count(head, ".param") == 1, "only a kernel with one array for its argument is simulated");
  name_ = head[1];
  parameter_ = head[head.size() - 2];
  argument_words_ = std::stoul(head.back()) / sizeof(std::uint64_t);
  std::istringstream statements(text.substr(body));
  for (std::string statement; std::getline(statements, statement, ';');) parse_statement(words_of(statement));
  check_that_data_is_only_moved();
}

// A register starts with a value that is no address and no size.
int Kernel::slot_of(const std::string& word) {
  const auto [found, is_new] = slots_.try_emplace(word, static_cast<int>(slots_.size()));
  if (is_new)
    initial_values_.push_back(std::isdigit(word[0]) != 0 ? std::stoull(word, nullptr, 0) : 0xBADBADBADBADBAD1);
  return found->second;
}

void Kernel::parse_statement(std::vector<std::string> words) {
  constexpr std::uint64_t k32 = 0xFFFFFFFF;
  constexpr std::uint64_t k64 = ~std::uint64_t{0};
  struct Opcode {
    Code code;
    std::uint64_t mask = k64;
    unsigned element_bytes = 0;
  };
  static const std::map<std::string_view, Opcode> kOpcodes = {{"mov.u32", {Code::move, k32}},
                                                              {"cvt.u64.u32", {Code::move, k32}},
                                                              {"setp.eq.u32", {Code::equal}},
                                                              {"setp.ne.u64", {Code::unequal}},
                                                              {"setp.ge.u64", {Code::at_least}},
                                                              {"add.u64", {Code::add}},
                                                              {"mul.wide.u32", {Code::multiply}},
                                                              {"mul.lo.u64", {Code::multiply}},
                                                              {"mad.lo.u32", {Code::multiply_add, k32}},
                                                              {"or.b64", {Code::either}},
                                                              {"and.b64", {Code::both}},
                                                              {"selp.u64", {Code::select}},
                                                              {"ld.param.u64", {Code::parameter}},
                                                              {"ld.volatile.global.u8", {Code::load, k64, 1}},
                                                              {"ld.volatile.global.v4.b32", {Code::load, k64, 4}},
                                                              {"st.global.u8", {Code::store, k64, 1}},
                                                              {"st.global.v4.b32", {Code::store, k64, 4}},
                                                              {"bra", {Code::branch}},
                                                              {"ret", {Code::finish}}};

  if (words.empty() || words[0] == ".reg") return;
  auto word = words.begin();
  if (word->ends_with(':')) {
    word->pop_back();
    const int label = slot_of(*word++);
    initial_values_[label] = instructions_.size();
  }
  Instruction& instruction = instructions_.emplace_back();
  instruction.runs_if = !word->starts_with("@!");
  instruction.guard = slot_of(word->starts_with('@') ? word++->substr(instruction.runs_if ? 1 : 2) : "1");
  const auto opcode = kOpcodes.find(*word++);
  require(opcode != kOpcodes.end(), "the kernel has an instruction that is not simulated");
  instruction.code = opcode->second.code;
  instruction.mask = opcode->second.mask;
  instruction.element_bytes = opcode->second.element_bytes;
  for (; word != words.end(); ++word) instruction.operands.push_back(slot_of(*word == parameter_ ? "0" : *word));
  if (instruction.code == Code::parameter) instruction.operands.resize(3, slot_of("0"));
  if (instruction.code != Code::load) return;
  // A load's address is moved to the front, where a store has it.
  instruction.operands.insert(instruction.operands.begin(), instruction.operands.back());
  instruction.operands.pop_back();
}

void Kernel::check_that_data_is_only_moved() const {
  std::set<int> data;
  std::set<int> others;
  for (const Instruction& instruction : instructions_) {
    const bool moves_data = instruction.code == Code::load || instruction.code == Code::store;
    for (std::size_t i = 0; i < instruction.operands.size(); ++i) {
      (moves_data && i > 0 ? data : others).insert(instruction.operands[i]);
    }
  }
  require(std::ranges::none_of(data, [&](int slot) { return others.contains(slot); }),
          "a kernel that computes with what it loads is not simulated");
}

// A register that is loaded from memory holds the address that it came from.
void Kernel::interpret_thread(const Launch& launch, std::vector<std::uint64_t>& values, Moves& moves) const {
  std::size_t stores = 0;
  for (std::size_t next = 0; next < instructions_.size();) {
    const Instruction& instruction = instructions_[next++];
    if ((values[instruction.guard] != 0) != instruction.runs_if) continue;
    const auto operand = [&](std::size_t index) -> std::uint64_t& { return values[instruction.operands[index]]; };
    const auto set = [&](std::uint64_t result) { operand(0) = result & instruction.mask; };
    switch (instruction.code) {
      case Code::move: set(operand(1)); break;
      case Code::equal: set(operand(1) == operand(2) ? 1 : 0); break;
      case Code::unequal: set(operand(1) != operand(2) ? 1 : 0); break;
      case Code::at_least: set(operand(1) >= operand(2) ? 1 : 0); break;
      case Code::add: set(operand(1) + operand(2)); break;
      case Code::multiply: set(operand(1) * operand(2)); break;
      case Code::multiply_add: set(operand(1) * operand(2) + operand(3)); break;
      case Code::either: set(operand(1) | operand(2)); break;
      case Code::both: set(operand(1) & operand(2)); break;
      case Code::select: set(operand(3) != 0 ? operand(1) : operand(2)); break;
      case Code::parameter: set(launch.argument.at(operand(2) / sizeof(std::uint64_t))); break;
      case Code::branch: next = operand(0); break;
      case Code::finish: return;
      case Code::load:
      case Code::store: {
        const std::size_t elements = instruction.operands.size() - 1;
        const std::uint64_t bytes = elements * instruction.element_bytes;
        require((operand(0) & (bytes - 1)) == 0, "the kernel used a misaligned address");
        if (instruction.code == Code::load) {
          for (std::size_t i = 0; i < elements; ++i) operand(1 + i) = operand(0) + i * instruction.element_bytes;
          break;
        }
        if (++stores > moves.size()) moves.emplace_back();
        std::vector<Move>& list = moves[stores - 1];
        for (std::size_t i = 0; i < elements; ++i) {
          const Move move{operand(0) + i * instruction.element_bytes, operand(1 + i), instruction.element_bytes};
          if (!list.empty() && list.back().to + list.back().bytes == move.to &&
              list.back().from + list.back().bytes == move.from) {
            list.back().bytes += move.bytes;
          } else {
            list.push_back(move);
          }
        }
      }
    }
  }
}

std::shared_ptr<const Kernel::Moves> Kernel::moves_of(const Launch& launch) {
  const std::lock_guard lock(mutex_);
  if (const auto known = known_launches_.find(launch); known != known_launches_.end()) return known->second;
  const auto moves = std::make_shared<Moves>();
  std::vector<std::uint64_t> values;
  for (unsigned y = 0; y < launch.grid[1]; ++y) {
    for (unsigned x = 0; x < launch.grid[0]; ++x) {
      for (unsigned thread = 0; thread < launch.threads; ++thread) {
        values = initial_values_;
        std::ranges::copy(std::array{x, y, launch.grid[0], launch.threads, thread}, values.begin());
        interpret_thread(launch, values, *moves);
      }
    }
  }
  constexpr std::size_t kMostKnown = 10000;  // This is more than a model's layers at all the sizes of a test.
  if (known_launches_.size() == kMostKnown) known_launches_.clear();
  return known_launches_[launch] = moves;
}

void Kernel::run(const Launch& launch, int device) {
  Memory& memory = Memory::instance();
  const std::shared_ptr<const Moves> moves = moves_of(launch);
  for (const std::vector<Move>& list : *moves) {
    for (const auto& [to, from, bytes] : list) {
      std::memcpy(memory.reach(device, to, bytes), memory.reach(device, from, bytes), bytes);
    }
  }
}

}  // namespace hostmoe::simulator
