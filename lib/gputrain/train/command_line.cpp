#include "gputrain/train/command_line.h"

#include <c10/util/ScopeExit.h>
#include <cfloat>

#include "gputrain/core/error.h"
#include "gputrain/core/process.h"
#include "gputrain/train/own_loop/loop_options.h"
#include "gputrain/train/program/task.h"

namespace gputrain {

namespace {

template <typename Value>
Value value_given(const cli::Arguments& arguments, const std::string& name) {
  if constexpr (std::is_same_v<Value, bool>) {
    return arguments.flag(name);
  } else if constexpr (std::is_same_v<Value, std::string>) {
    return arguments.text(name);
  } else if constexpr (std::is_same_v<Value, double>) {
    return *arguments.number(name, -DBL_MAX, DBL_MAX);
  } else {
    using Limits = std::numeric_limits<Value>;
    return static_cast<Value>(*arguments.integer(name, Limits::min(), Limits::max()));
  }
}

template <typename Value>
cli::Option option_for(const std::string& name, const Value& usual, const std::string& help) {
  if constexpr (std::is_same_v<Value, bool>) {
    return cli::switch_option(name, help, usual);
  } else {
    const char* value = std::is_same_v<Value, std::string> ? "TEXT" : std::is_same_v<Value, double> ? "X" : "N";
    return {name, value, help, fmt::format("{}", usual)};
  }
}

}  // namespace

class CommandLine::Program : public app::Task {
 public:
  struct OwnOption {
    cli::Option option;
    /// Sets the variable, and returns its value as text.
    std::function<std::string(const cli::Arguments&)> read;
    OnResume on_resume;
  };

  cli::Usage usage() const override {
    const std::string name = core::own_executable().filename();
    cli::Usage usage{name, "[OPTIONS]", summary, {}, {"gputrain run --gpus 2 -- " + name + " --epochs 10"}};
    for (const OwnOption& each : own) usage.options.push_back(each.option);
    return usage;
  }
  TrainerOptions defaults() const override { return usual; }
  bool can_shard_parameters() const override { return true; }
  void check(const cli::Arguments& arguments, const TrainerOptions& options) override {
    const TrainerOptions complete = read_own(arguments, options);
    for (const auto& callback : checks) callback(complete);
  }
  void warn_before_job(const cli::Arguments& /*arguments*/) const override {}
  bool trains(const cli::Arguments& /*arguments*/) const override { return true; }
  // The program may do anything before and after its fits, and Ctrl-C must end that.
  bool holds_signals(const cli::Arguments& /*arguments*/) const override { return false; }
  int run(Group& group, const cli::Arguments& /*arguments*/, TrainerOptions options) override {
    options.settings.insert(settings_.begin(), settings_.end());
    train::command_line_options() = options;
    const auto forget = c10::make_scope_exit([] { train::command_line_options().reset(); });
    return body(group, std::move(options));
  }

  std::string summary;
  TrainerOptions usual;
  std::vector<OwnOption> own;
  std::vector<std::function<void(const TrainerOptions&)>> checks;
  std::function<int(Group&, TrainerOptions)> body;

 private:
  TrainerOptions read_own(const cli::Arguments& arguments, TrainerOptions options) {
    for (const OwnOption& each : own) {
      const std::string value = each.read(arguments);
      if (each.on_resume == OnResume::must_match) settings_[each.option.name] = value;
    }
    options.settings.insert(settings_.begin(), settings_.end());
    return options;
  }

  std::map<std::string, std::string> settings_;
};

CommandLine::CommandLine(std::string summary, TrainerOptions defaults) : program_(std::make_unique<Program>()) {
  program_->summary = std::move(summary);
  program_->usual = std::move(defaults);
}

CommandLine::~CommandLine() = default;

void CommandLine::add(const std::string& name, Variable variable, const std::string& help, OnResume on_resume) {
  std::visit(
      [&]<typename Value>(Value* target) {
        // The default is put back each time, since --check may go through many command lines.
        const auto read = [name, target, usual = *target](const cli::Arguments& arguments) {
          *target = arguments.has(name) ? value_given<Value>(arguments, name) : usual;
          return fmt::format("{}", *target);
        };
        // The Trainer compares the data's content under this name, and so lets the data move.
        const bool is_data = name == "data" || name == "validation-data";
        program_->own.push_back({option_for(name, *target, help), read, is_data ? OnResume::may_change : on_resume});
      },
      variable);
}

void CommandLine::on_check(std::function<void(const TrainerOptions&)> check) {
  program_->checks.push_back(std::move(check));
}

int CommandLine::run(int argc, const char* const* argv, const std::function<int(Group&, TrainerOptions)>& body) {
  program_->body = body;
  return app::task_main(*program_, {argv + std::min(argc, 1), argv + argc});
}

}  // namespace gputrain
