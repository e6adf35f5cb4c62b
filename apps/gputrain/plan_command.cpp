#include <cmath>
#include <fmt/format.h>

#include "command.h"
#include "gputrain/cluster/nvml.h"
#include "gputrain/core/installation.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/insight/plan/plan.h"
#include "gputrain/launch/submit/program_check.h"
#include "gputrain/slurm/client.h"
#include "gputrain/slurm/job.h"

namespace gputrain::app {

namespace {

// The user's --time, within what the partition allows.
std::optional<double> job_limit(const cli::Arguments& arguments, const Environment& environment) {
  double longest = 0;
  if (arguments.flag("submit") || arguments.has("partition") || environment.has("SLURM_JOB_ID")) {
    const std::string partition =
        arguments.has("partition") ? arguments.text("partition") : environment.text("SLURM_JOB_PARTITION");
    for (const slurm::Node& node : slurm::nodes_in(slurm::Client(environment).nodes(), partition))
      longest = std::max(longest, node.time_limit ? node.time_limit->count() : HUGE_VAL);
  }
  const auto asked =
      arguments.has("time") ? slurm::parse_time_limit(arguments.text("time"), arguments.label("time")) : std::nullopt;
  const double limit = std::min(longest > 0 ? longest : HUGE_VAL, asked ? asked->count() : HUGE_VAL);
  return std::isinf(limit) ? std::nullopt : std::optional(limit);
}

insight::PlanTerms read_terms(const cli::Arguments& arguments, const launch::RunRequest& request,
                              const Environment& environment) {
  const auto giga = [&](const char* name, double least) {
    const auto value = arguments.number(name, least, 1e9);
    return value ? std::optional(*value * 1e9) : std::nullopt;
  };
  return {.prices = insight::read_prices(arguments),
          .links = {giga("node-bandwidth", 1e-6), giga("network-bandwidth", 1e-6)},
          .extra = {.stopped_seconds = arguments.duration("stopped-time").value_or(Seconds(0)).count(),
                    .bytes_down = giga("download", 0).value_or(0),
                    .bytes_up = giga("upload", 0).value_or(0)},
          .mirrored = !request.mirror.empty(),
          .job_limit = job_limit(arguments, environment),
          .until_deadline = request.deadline ? std::optional(*request.deadline - core::wall_time()) : std::nullopt};
}

int planned_ranks(const cli::Arguments& arguments, const launch::RunRequest& request, const Environment& environment) {
  if (arguments.flag("submit")) {
    const slurm::Client client(environment);
    return launch::read_job_request(arguments, request.traits, client.nodes(), client).ranks;
  }
  if (arguments.text("gpus") == "all") return static_cast<int>(cluster::list_gpus().size());
  if (arguments.has("devices")) return static_cast<int>(core::split(arguments.text("devices"), ',').size());
  for (const char* name : {"ranks", "ranks-per-node", "gpus"}) {
    if (const auto count = core::parse_integer(arguments.text(name))) return static_cast<int>(*count);
  }
  return 1;
}

int plan(cli::Arguments& arguments, const Environment& environment) {
  insight::prepare_trial(arguments, environment);
  const launch::RunRequest request = insight::read_trial_request(arguments, environment);
  const insight::PlanTerms terms = read_terms(arguments, request, environment);
  // It says how much memory it needs, which a trial that does not fit cannot tell.
  if (Path(request.program[0]).filename() == "gputrain-finetune" && request.container.empty()) {
    launch::check_trainer_options({request.program}, planned_ranks(arguments, request, environment),
                                  core::with_own_programs(environment));
  }
  const Seconds budget = std::max(*arguments.duration("trial-time"), Seconds(0.01));
  core::log_notice(fmt::format("timing about 100 steps, for at most {}", core::format_duration(budget)));
  Environment variables = environment;
  variables.erase("GPUTRAIN_EXACT");  // the comparison would be timed too
  const insight::Plan made =
      insight::make_plan(insight::Trial(arguments, variables).run(request.program, budget), terms);
  fmt::print("{}", arguments.flag("json") ? formats::to_text(made.figures) + "\n" : made.text);
  return 0;
}

}  // namespace

Subcommand plan_command() {
  std::vector<cli::Option> options = insight::price_options();
  options.insert(options.end(),
                 {{"stopped-time", "T", "how long the machine will be kept while stopped"},
                  {"download", "GB", "what it will receive, such as the data"},
                  {"upload", "GB", "what it will send, besides the mirror"},
                  {"node-bandwidth", "GB/S", "between ranks on a node, for projections (default: as measured, or 10)"},
                  {"network-bandwidth", "GB/S", "between nodes (default: as measured, or 1.25)"},
                  {"trial-time", "T", "time fewer steps if 100 would take longer than this", "30s"},
                  kJsonOption});
  cli::Usage usage = insight::trial_usage(options);
  usage.command = "gputrain plan";
  usage.synopsis = "[OPTIONS] -- PROGRAM [ARGS...]";
  usage.summary =
      "Estimate a run's time, memory, disk and cost from a short trial.\nIt takes the options of `run` and `submit`, "
      "and leaves no run behind.";
  usage.examples = {
      "gputrain plan --gpus 1 -- gputrain-train --model resnet18 --data cifar10 --epochs 90",
      "gputrain plan --deadline 8h --price-running 0.79 --currency EUR --mirror lab:runs/a -- python train.py"};
  return {usage, plan};
}

}  // namespace gputrain::app
