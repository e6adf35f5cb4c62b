#include "gputrain/launch/submit/program_check.h"

#include <fcntl.h>
#include <set>
#include <thread>

#include "gputrain/core/build_info.h"
#include "gputrain/core/installation.h"
#include "gputrain/core/log.h"
#include "gputrain/core/random.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/json.h"

namespace gputrain::launch {

namespace {

/// Shows each line of the check as it comes, and only once. Gives the exit code.
int run_check(const Command& command, const Environment& environment) {
  // gputrain-finetune turns its data into tokens here, so that no GPU waits for that.
  const Seconds limit = Path(command[0]).filename() == "gputrain-finetune" ? std::chrono::hours(24) : Seconds(600);
  const core::Descriptor nothing(::open("/dev/null", O_RDWR | O_CLOEXEC));
  const core::Pipe errors;
  core::Process check(command, environment,
                      {.input = nothing.get(), .output = nothing.get(), .errors = errors.write.get()});
  std::set<std::string> said;
  std::string unshown;
  for (core::AwakeClock clock; clock.now() < limit; std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
    const std::optional<int> code = check.poll();
    core::read_available(errors.read.get(), unshown);
    const std::size_t whole = code ? unshown.size() : unshown.rfind('\n') + 1;
    for (const std::string& line : core::split(unshown.substr(0, whole), '\n')) {
      if (!line.empty() && said.insert(line).second) core::log_line(line);
    }
    unshown.erase(0, whole);
    if (code) return *code;
  }
  throw Error(command[0] + " did not finish within " + core::format_duration(limit),
              "check that it works by hand: " + core::shell_join(command));
}

}  // namespace

// One process checks them all, since loading LibTorch takes far longer than a check.
void check_trainer_options(const std::vector<Command>& commands, int ranks, Environment environment) {
  environment.set("GPUTRAIN_CHECK_RANKS", std::to_string(ranks));
  const Path list = std::filesystem::temp_directory_path() / ("gputrain-check-" + core::random_hex(8));
  if (commands.size() > 1) {
    core::replace_file(list, formats::to_text(commands), core::Durability::cached);
    environment.set("GPUTRAIN_CHECK_EACH", list);
  }
  const int code = run_check(core::concatenated(commands[0], {"--check"}), environment);
  core::try_remove(list);
  const std::string name = Path(commands[0][0]).filename();
  if (code == kExitBadInput) throw InputError("nothing was submitted", "correct the options of " + name);
  if (code != 0) core::log_warning("the options of " + name + " could not be checked on this machine");
}

Environment as_in_job(Environment environment) {
  environment.set("PATH", core::program_links().string() + ":" + core::with_own_programs(environment).text("PATH"));
  return environment;
}

void check_program(const std::vector<Command>& commands, const RunRequest& request, const JobRequest& job,
                   const Environment& environment) {
  const Path program = core::require_program(request.program[0], as_in_job(environment));
  const bool is_our_trainer = request.traits.is_trainer &&
                              std::filesystem::canonical(program).parent_path() == core::own_executable().parent_path();
  const bool can_use_gpus = core::built_with_cuda() || !environment.text("GPUTRAIN_ACCELERATOR").empty();
  if (is_our_trainer && job.gpus_per_node > 0 && !can_use_gpus) {
    throw InputError("the job asks for GPUs, but this " + program.filename().string() + " was built without CUDA",
                     "load a CUDA build (./dev install --variant cuda12 or cuda13), or ask for no GPUs");
  }
  // An earlier job may make what this one reads.
  if ((is_our_trainer || request.traits.has_command_line) && !job.passes("dependency")) {
    check_trainer_options(commands, job.ranks, as_in_job(environment));
  }
  if (request.traits.is_python && request.program.size() > 1 && request.program[1].ends_with(".py") &&
      !std::filesystem::exists(request.program[1])) {
    throw InputError(request.program[1] + " does not exist", "check the path");
  }
}

}  // namespace gputrain::launch
