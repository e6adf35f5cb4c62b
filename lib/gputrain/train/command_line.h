#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "gputrain/train/trainer.h"

namespace gputrain {

/// Gives a program the training options of gputrain-train, with --help, --config and --check, and options of its own.
class CommandLine {
 public:
  /// `summary` says in the help what the program does. The options start from `defaults`.
  explicit CommandLine(std::string summary, TrainerOptions defaults = {});
  CommandLine(const CommandLine&) = delete;
  CommandLine& operator=(const CommandLine&) = delete;
  ~CommandLine();

  using Variable = std::variant<bool*, int*, std::int64_t*, double*, std::string*>;
  /// Whether an option goes into `TrainerOptions::settings`, so that a run resumes only with the same value.
  enum class OnResume { must_match, may_change };
  /// Adds --NAME, which sets the variable. The value that the variable has now is the default.
  void add(const std::string& name, Variable variable, const std::string& help,
           OnResume on_resume = OnResume::must_match);

  /// `check` sees the variables set, and throws an InputError for a mistake. It runs at every start, and for --check.
  void on_check(std::function<void(const TrainerOptions&)> check);

  /// For `main`, in place of `gputrain::run`. `body` is not called for --help, --version and --check.
  int run(int argc, const char* const* argv, const std::function<int(Group&, TrainerOptions)>& body);

 private:
  class Program;
  std::unique_ptr<Program> program_;
};

}  // namespace gputrain
