// Interprets a kernel in the few PTX instructions that copy.ptx uses, thread by thread.
//
// That is far slower than copying. But the kernel may only store what it has loaded, so the bytes that a launch moves
// depend on nothing but its grid and its argument. The interpreter finds those once, and a repeated launch reuses them.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace hostmoe::simulator {

class Kernel {
 public:
  struct Launch {
    std::array<unsigned, 2> grid;
    unsigned threads;
    std::vector<std::uint64_t> argument;

    auto operator<=>(const Launch&) const = default;
  };

  explicit Kernel(const std::string& ptx);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::size_t argument_words() const { return argument_words_; }

  void run(const Launch& launch, int device);

 private:
  enum class Code {
    move,
    equal,
    unequal,
    at_least,
    add,
    multiply,
    multiply_add,
    either,
    both,
    select,
    parameter,
    load,
    store,
    branch,
    finish
  };

  // Registers and constants alike are indexes into the values.
  struct Instruction {
    Code code{};
    std::uint64_t mask = 0;  // It cuts the result to its type.
    unsigned element_bytes = 0;
    int guard = 0;
    bool runs_if = true;
    std::vector<int> operands;
  };

  struct Move {
    std::uint64_t to;
    std::uint64_t from;
    std::uint64_t bytes;
  };

  // A thread's n-th store usually continues the n-th store of the thread before, so each n has its own list.
  using Moves = std::vector<std::vector<Move>>;

  void parse_statement(std::vector<std::string> words);
  int slot_of(const std::string& word);
  void check_that_data_is_only_moved() const;
  void interpret_thread(const Launch& launch, std::vector<std::uint64_t>& values, Moves& moves) const;
  [[nodiscard]] std::shared_ptr<const Moves> moves_of(const Launch& launch);

  std::string name_;
  std::string parameter_;
  std::size_t argument_words_ = 0;
  std::map<std::string, int> slots_;
  std::vector<std::uint64_t> initial_values_;
  std::vector<Instruction> instructions_;

  std::mutex mutex_;
  std::map<Launch, std::shared_ptr<const Moves>> known_launches_;
};

}  // namespace hostmoe::simulator
