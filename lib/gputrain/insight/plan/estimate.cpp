#include "gputrain/insight/plan/estimate.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "gputrain/core/error.h"

namespace gputrain::insight {

namespace {

// PCIe and 10 Gbit/s Ethernet, so that projections err on the slow side.
constexpr double kWithinNode = 10e9;
constexpr double kBetweenNodes = 1.25e9;

double ring_bytes(const Measurement& trial, int ranks) { return 2.0 * (ranks - 1) / ranks * trial.gradient_bytes; }
double ring_latency(int ranks, int nodes) { return 2.0 * (ranks - 1) * (nodes > 1 ? 50e-6 : 10e-6); }

double bandwidth_for(const Measurement& trial, int nodes, const Links& links) {
  if (const auto given = nodes > 1 ? links.between_nodes : links.within_node) return *given;
  const double transfer = trial.communication - ring_latency(trial.ranks, trial.nodes);
  const bool was_used = trial.ranks > 1 && (trial.nodes > 1) == (nodes > 1) && transfer > 0 && trial.gradient_bytes > 0;
  return was_used ? ring_bytes(trial, trial.ranks) / transfer : nodes > 1 ? kBetweenNodes : kWithinNode;
}

}  // namespace

Measurement measure(const TrialResult& result) {
  const Json& trial = result.status.trial;
  const Json timed = formats::object_field(trial, "timed");
  const Json warm_up = formats::object_field(trial, "warm_up");
  const auto number = [](const Json& object, const char* key) { return formats::field(object, key, 0.0); };
  const double steps = number(timed, "steps");
  if (steps <= 0)
    throw InputError("the program ended without timing any steps",
                     "give it a command line that trains; a Python script must use gputrain.Run, or call "
                     "gputrain.should_stop at every step");
  if (number(trial, "total_steps") <= 0)
    throw InputError("the program does not say how many steps it makes",
                     "call gputrain.should_stop(step, total_steps), or in C++ set RunOptions::max_steps");
  Measurement found{.ranks = static_cast<int>(std::max<std::int64_t>(result.attempt.ranks, 1)),
                    .nodes = result.attempt.nodes,
                    .gpus = result.attempt.gpus,
                    .total_steps = formats::count_field(trial, "total_steps"),
                    .timed_steps = std::llround(steps),
                    .steps_per_epoch = formats::count_field(trial, "steps_per_epoch"),
                    .batch_size = formats::count_field(trial, "batch_size"),
                    .shut_down = std::max(result.ended - number(trial, "ended"), 0.0),
                    .step = number(timed, "seconds") / steps,
                    .communication = result.attempt.ranks > 1 ? number(timed, "communication_seconds") / steps : 0,
                    .evaluation = number(trial, "evaluation_seconds"),
                    .save_pause = number(trial, "pause_seconds"),
                    .save = result.status.save_seconds,
                    .checkpoint_steps = formats::count_field(trial, "checkpoint_steps"),
                    .checkpoint_seconds = number(trial, "checkpoint_seconds"),
                    .keep_checkpoints = formats::field(trial, "keep_checkpoints", std::int64_t{3}),
                    .checkpoint_bytes = static_cast<double>(result.status.checkpoint_bytes)};
  found.eval_every = formats::count_field(trial, "eval_every");
  found.start_up = std::max(number(trial, "began") - result.started, 0.0) +
                   std::max(number(warm_up, "seconds") - number(warm_up, "steps") * found.step, 0.0);
  // A script's checkpoint is taken to hold the weights and Adam's two moments.
  found.gradient_bytes = formats::field(trial, "gradient_bytes", found.checkpoint_bytes / 3);
  return found;
}

Estimate estimate(const Measurement& trial, int ranks, int nodes, const Links& links) {
  Estimate run{.ranks = ranks,
               .nodes = nodes,
               .measured = ranks == trial.ranks && nodes == trial.nodes,
               .bandwidth = bandwidth_for(trial, nodes, links),
               .start_and_end = trial.start_up + trial.shut_down};
  const double share = static_cast<double>(trial.ranks) / ranks;
  const double projected = (trial.step - trial.communication) * share + ring_bytes(trial, ranks) / run.bandwidth +
                           ring_latency(ranks, nodes);
  run.training = static_cast<double>(trial.total_steps) * (run.measured ? trial.step : projected);
  const std::int64_t epochs = trial.steps_per_epoch > 0 ? (trial.total_steps - 1) / trial.steps_per_epoch + 1 : 1;
  const std::int64_t extra = trial.eval_every > 0 ? (trial.total_steps - 1) / trial.eval_every : 0;
  run.evaluations = trial.evaluation <= 0 ? 0 : trial.eval_every > 0 ? extra + 1 : epochs;
  run.evaluating = static_cast<double>(run.evaluations) * trial.evaluation * share;

  // Every save sets the clock of the timed ones back.
  run.saves =
      std::min(epochs + extra + (trial.checkpoint_steps > 0 ? (trial.total_steps - 1) / trial.checkpoint_steps : 0),
               trial.total_steps);
  const double between = (run.training + run.evaluating) / static_cast<double>(run.saves);
  if (trial.checkpoint_seconds > 0)
    run.saves =
        std::min(run.saves * (1 + static_cast<std::int64_t>(between / trial.checkpoint_seconds)), trial.total_steps);
  // A save is written behind the training, unless the one before is still being written.
  const double backlog = std::max(trial.save - (run.training + run.evaluating) / static_cast<double>(run.saves), 0.0);
  run.saving = static_cast<double>(run.saves) * trial.save_pause + static_cast<double>(run.saves - 1) * backlog;
  return run;
}

std::vector<Estimate> estimate_sizes(const Measurement& trial, const Links& links) {
  const int full_node = trial.nodes > 1 ? trial.ranks / trial.nodes : 8;
  const std::set<std::pair<int, int>> sizes = {
      {1, 1}, {1, 2}, {1, 4}, {1, 8}, {2, 2 * full_node}, {4, 4 * full_node}, {trial.nodes, trial.ranks}};
  std::vector<Estimate> all;
  for (const auto& [nodes, ranks] : sizes) {
    const Estimate run = estimate(trial, ranks, nodes, links);
    if (run.measured || trial.batch_size == 0 || ranks <= trial.batch_size) all.push_back(run);
  }
  return all;
}

std::optional<std::int64_t> count_starts(const Estimate& run, double window, double margin) {
  if (run.seconds() + margin <= window) return 1;
  const double useful = window - margin - run.start_and_end;
  if (useful <= 0) return std::nullopt;
  return std::llround(std::ceil((run.seconds() - run.start_and_end) / useful));
}

double with_margin(double seconds) { return std::ceil((1.2 * seconds + 300) / 60) * 60; }

// Beside those that are kept stand the best one and the one being written; and the best and final weights.
double disk_bytes(const Measurement& trial, const Estimate& run) {
  const std::int64_t kept = std::max<std::int64_t>(trial.keep_checkpoints, 2) + 2;
  const bool knows_saves = trial.steps_per_epoch > 0;
  return static_cast<double>(knows_saves ? std::min(run.saves, kept) : kept) * trial.checkpoint_bytes +
         2 * trial.gradient_bytes;
}

double mirror_bytes(const Measurement& trial, const Estimate& run) {
  return static_cast<double>(run.saves) * trial.checkpoint_bytes +
         static_cast<double>(run.evaluations + 1) * trial.gradient_bytes;
}

}  // namespace gputrain::insight
