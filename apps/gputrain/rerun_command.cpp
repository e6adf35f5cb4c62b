#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include "command.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/insight/clean/cleaner.h"
#include "gputrain/insight/status/run_lookup.h"
#include "gputrain/insight/status/run_state.h"
#include "gputrain/insight/wording.h"
#include "gputrain/launch/rerun/rerun.h"
#include "gputrain/runs/provenance.h"

namespace gputrain::app {

namespace {

// A run's record names commands to run.
void require_own_record(const runs::RunDirectory& run) {
  struct stat facts{};
  if (::stat((run.path() / "run.json").c_str(), &facts) != 0 || facts.st_uid == ::getuid()) return;
  throw InputError(run.path().string() + " belongs to another user, so its command is not started",
                   "add --run-dir and --dry-run, read the command, and run it yourself if you trust it");
}

// Returns false if there is nothing to do.
bool announce_resume(const runs::RunDirectory& run, const Environment& environment) {
  slurm::QueueCache queue(environment, false);
  const insight::RunState now = insight::observe_runs({run}, queue).at(0);
  if (now.may_go_on || run.is_live()) {
    throw InputError(fmt::format("{} has not ended{}", run.path().string(),
                                 now.reason.empty() ? "" : ": " + insight::printable(now.reason)),
                     "end it with `gputrain stop`, or give a change after two dashes for a new run");
  }
  if (now.reason == insight::kPartlyDeleted)
    throw InputError(run.path().string() + " is " + now.reason, "for a new run like it, add another --run-dir");
  // A start of a finished run repeats an upload that has failed.
  const bool lacks_upload =
      now.recorded.resumable && now.recorded.has_mirror() && now.recorded.exit_code != kExitFinished;
  if (now.state == runs::State::finished && !lacks_upload) {
    core::log_notice(run.path().string() +
                     " has finished, so there is nothing to resume\n  for a new run, give a change after two dashes, "
                     "or another --run-dir");
    return false;
  }
  core::log_notice(now.recorded.resumable
                       ? "resuming " + run.path().string()
                       : "starting " + run.path().string() + " again; it has no checkpoint that gputrain knows");
  return true;
}

int rerun(cli::Arguments& arguments, const Environment& environment) {
  if (!arguments.unknown().empty()) {
    throw InputError(fmt::format("`gputrain rerun` has no option {:.80}", arguments.unknown()[0]),
                     "the program's options go after two dashes: gputrain rerun RUN -- --lr 0.01");
  }
  const Command& words = arguments.rest();
  const auto named = words.empty() || words[0].starts_with('-') ? std::vector<runs::RunDirectory>{}
                                                                : insight::find_runs({words[0]}, environment);
  if (named.size() != 1)
    throw InputError("name one run", "write: gputrain rerun RUN [-- CHANGES...]; `gputrain status` lists your runs");
  const auto run = runs::RunDirectory::existing(named[0].path());
  if (!arguments.flag("dry-run")) require_own_record(run);
  const launch::Rerun plan = launch::plan_rerun(run, arguments, {words.begin() + 1, words.end()}, environment);
  if (plan.is_new) {
    std::string text = fmt::format("a new run like {}, {}", run.path().string(),
                                   plan.differences.empty() ? "with the same arguments" : "but with");
    for (const std::string& line : plan.differences) text += "\n  " + insight::printable(line);
    core::log_notice(runs::without_secrets(text, environment));
  }
  const std::string here = std::filesystem::current_path();
  if (arguments.flag("dry-run")) {
    fmt::print("cd {} && gputrain {}\n", core::shell_quote(here),
               core::shell_join(runs::command_without_secrets(plan.line, environment)));
    return kExitFinished;
  }
  if (!plan.is_new && !announce_resume(run, environment)) return kExitFinished;
  Environment there = environment;
  there.set("PWD", here);
  core::exec_command(core::concatenated({core::own_executable()}, plan.line), there);
}

}  // namespace

Subcommand rerun_command() {
  std::vector<cli::Option> options = {
      {"run-dir", "D", "where the new run goes (default: a new folder beside the old run)"},
      {"without", "NAME", "leave out this option of the program, or else of gputrain", "", true},
      {"directory", "DIR", "the folder to work in, if the project has moved"},
      {"submit", "", "queue it on Slurm, although the old run was not submitted"},
      {"dry-run", "", "print the command, and change nothing"}};
  std::ranges::copy(launch::rerun_overrides(), std::back_inserter(options));
  return {{.command = "gputrain rerun",
           .synopsis = "RUN [--run-dir D] [OPTIONS] [-- CHANGES...]",
           .summary = "Resume a run, or start a new one like it with a change.\nIt gets the same resources, working "
                      "directory and snapshot. Options of `run` and `submit` replace the old ones.",
           .options = options,
           .examples = {"gputrain rerun runs/resnet -- --lr 0.01", "gputrain rerun runs/resnet",
                        "gputrain rerun 4711 --mem 64G"},
           .rest = cli::Usage::Rest::words,
           .passes_unknown = true},
          rerun};
}

}  // namespace gputrain::app
