#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "gputrain/insight/trial.h"

namespace gputrain::insight {

/// What a trial showed. All times are seconds; what a Python script does not tell is 0.
struct Measurement {
  int ranks = 1;
  int nodes = 1;
  int gpus = 0;
  std::int64_t total_steps = 0;
  std::int64_t timed_steps = 0;
  std::int64_t steps_per_epoch = 0;
  std::int64_t batch_size = 0;
  /// Before the first step, with what the first steps take beyond the usual; and after the last.
  double start_up = 0;
  double shut_down = 0;
  double step = 0;
  double communication = 0;  ///< The part of a step.
  double evaluation = 0;
  /// How long a save holds up training, and how long it takes in all.
  double save_pause = 0;
  double save = 0;
  std::int64_t checkpoint_steps = 0;
  double checkpoint_seconds = 0;
  std::int64_t keep_checkpoints = 3;
  double checkpoint_bytes = 0;
  double gradient_bytes = 0;
  std::int64_t eval_every = 0;
};

/// Throws if the program did not say enough.
Measurement measure(const TrialResult& result);

/// Gradients go round a ring, and no communication is hidden behind compute.
struct Links {
  /// Bytes a second. Without one, that of the trial counts if it used such a link, and else a default.
  std::optional<double> within_node;
  std::optional<double> between_nodes;
};

struct Estimate {
  int ranks = 1;
  int nodes = 1;
  bool measured = false;
  double bandwidth = 0;
  double start_and_end = 0;
  double training = 0;
  double evaluating = 0;
  double saving = 0;
  std::int64_t evaluations = 0;
  std::int64_t saves = 0;

  double seconds() const { return start_and_end + training + evaluating + saving; }
};

/// The whole run, at the same global batch, on ranks like those of the trial.
Estimate estimate(const Measurement& trial, int ranks, int nodes, const Links& links);

/// The trial's own size, 1, 2, 4 and 8 ranks on one node, and more nodes.
std::vector<Estimate> estimate_sizes(const Measurement& trial, const Links& links);

/// How many starts of at most `window` seconds the run takes, each stopping `margin` early. None if no
/// start would get anywhere.
std::optional<std::int64_t> count_starts(const Estimate& run, double window, double margin);

/// A time limit for a run that is expected to take `seconds`.
double with_margin(double seconds);

double disk_bytes(const Measurement& trial, const Estimate& run);
double mirror_bytes(const Measurement& trial, const Estimate& run);

}  // namespace gputrain::insight
