#include <torch/version.h>

#include "gputrain/core/build_info.h"
#include "gputrain/core/log.h"
#include "gputrain/core/process.h"
#include "gputrain/core/stop_signals.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/json.h"
#include "gputrain/train/program/task.h"
#include "gputrain/train/program/trainer_options.h"
#include "gputrain/train/wandb_sender.h"

namespace gputrain::app {

namespace {

cli::Usage usage_of(const Task& task) {
  cli::Usage usage = task.usage();
  std::ranges::copy(trainer_options(task.defaults()), std::back_inserter(usage.options));
  if (task.can_shard_parameters()) {
    usage.options.push_back(cli::switch_option(
        "shard-parameters", "each rank keeps only its share of the weights, gradients and optimizer state",
        task.defaults().shard_parameters));
  }
  usage.options.insert(
      usage.options.end(),
      {{"wandb", "PROJECT",
        "send the metrics to this project of Weights & Biases; python3 must have the package wandb"},
       {"allow-login-node", "", "without `gputrain run`, train even if this looks like a cluster's login node"},
       {"config", "FILE", "read options from `name = value` lines; the command line wins"},
       {"check", "", "only check the options, and that the data and weights are there; `gputrain submit` does"},
       {"version", "", "print the version"}});
  return usage;
}

// A mistake of the program's author. A name must work in a config file too, where case and underscores do not count.
void check_names(const cli::Usage& usage) {
  for (const cli::Option& option : usage.options) {
    const std::string& name = option.name;
    if (name.empty() || name[0] == '-' ||
        name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") != std::string::npos)
      throw InputError(fmt::format("the program has an option named '{:.80}'", name),
                       "use small letters, digits and dashes, as in hidden-width");
    if (name == "help" || std::ranges::count(usage.options, name, &cli::Option::name) > 1)
      throw InputError(fmt::format("the program has two options named --{}", name), "give its own one another name");
  }
}

cli::Arguments read_arguments(const Task& task, const Command& line) {
  cli::Arguments arguments(usage_of(task), line);
  if (arguments.has("config")) arguments.fill(cli::read_config(arguments.text("config")));
  return arguments;
}

TrainerOptions checked_options(Task& task, const cli::Arguments& arguments) {
  TrainerOptions options = task.defaults();
  if (task.can_shard_parameters() && arguments.has("shard-parameters"))
    options.shard_parameters = arguments.flag("shard-parameters");
  options = read_trainer_options(arguments, std::move(options));
  const std::string project = arguments.text("wandb");
  if (arguments.has("wandb") && (project.empty() || project.find_first_of("/\\#?%:") != std::string::npos)) {
    throw InputError(fmt::format("--wandb is '{:.80}'", project),
                     "give the name of a project, without any of / \\ # ? % :; WANDB_ENTITY chooses the team");
  }
  task.check(arguments, options);
  return options;
}

int check(Task& task, const Command& own_line) {
  try {
    // `gputrain sweep` lists the commands of all its runs in a file.
    const auto list = Environment::current().get("GPUTRAIN_CHECK_EACH");
    for (const Command line : list ? Json::parse(core::read_file(*list)) : Json::array({own_line})) {
      const cli::Arguments arguments = read_arguments(task, {line.begin() + (list ? 1 : 0), line.end()});
      checked_options(task, arguments);
      task.warn_before_job(arguments);
    }
    return kExitFinished;
  } catch (const Error& error) {
    core::log_error(error);
    return error.exit_code();
  }
}

// Without a launcher, it asks one, and prints any refusal. That must come before a GPU is opened.
bool host_may_train(const Task& task, const Command& line) {
  const auto environment = Environment::current();
  Path launcher = core::own_executable().parent_path() / "gputrain";
  if (!std::filesystem::exists(launcher)) launcher = core::find_program("gputrain", environment).value_or(launcher);
  if (environment.has("GPUTRAIN_LAUNCHER") || environment.has("SLURM_PROCID") || !std::filesystem::exists(launcher))
    return true;
  Command question = {launcher, "helper", "--", "may-train"};
  try {
    const cli::Arguments arguments = read_arguments(task, line);
    if (!task.trains(arguments)) return true;
    if (arguments.flag("allow-login-node")) question.emplace_back("--allow-login-node");
  } catch (const Error&) {
    return true;  // the group reports it, once for all ranks
  }
  if (!core::built_with_cuda()) question.emplace_back("--gpus=0");
  question.insert(question.end(), {"--", task.usage().command});
  const auto answer = core::run_command(core::concatenated(question, line), environment, Seconds(600));
  if (!answer.errors.empty()) core::log_line(core::trim(answer.errors));
  return answer.code != kExitBadInput;
}

// The Trainer reads it from the environment, which can be changed only before there are other threads.
void pass_on_wandb_project(const Task& task, const Command& line) {
  try {
    const cli::Arguments arguments = read_arguments(task, line);
    if (arguments.has("wandb")) ::setenv(train::kWandbProjectVariable, arguments.text("wandb").c_str(), 1);
  } catch (const Error&) {
    return;  // the group reports it, once for all ranks
  }
}

}  // namespace

int task_main(Task& task, const Command& line) {
  try {
    check_names(usage_of(task));
  } catch (const Error& error) {
    core::log_error(error);
    return error.exit_code();
  }
  // These work even beside a mistake.
  const auto asks_for = [&](const char* option) { return std::ranges::count(line, option) > 0; };
  if (asks_for("--help") || asks_for("-h") || asks_for("--version")) {
    const std::string version = fmt::format("{} {} (LibTorch {}, {} CUDA)\n", task.usage().command, core::version(),
                                            TORCH_VERSION, core::built_with_cuda() ? "with" : "without");
    fmt::print("{}", asks_for("--version") ? version : cli::help_text(usage_of(task)));
    return kExitFinished;
  }
  if (asks_for("--check")) return check(task, line);
  if (!host_may_train(task, line)) return kExitBadInput;
  pass_on_wandb_project(task, line);
  // Inside the group, so that a mistake which every rank sees is reported once.
  return run([&](Group& group) {
    const cli::Arguments arguments = read_arguments(task, line);
    std::optional<core::StopSignals> signals;
    if (task.holds_signals(arguments)) signals.emplace();
    return task.run(group, arguments, checked_options(task, arguments));
  });
}

}  // namespace gputrain::app
