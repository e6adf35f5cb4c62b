#pragma once

#include <future>
#include <optional>

#include "gputrain/runs/run_directory.h"
#include "gputrain/train/checkpoint/training_state.h"

namespace gputrain::train {

/// Rank 0's writer of checkpoints and weights. One thread writes, in the order asked, while training goes on.
class CheckpointWriter {
 public:
  CheckpointWriter(runs::RunDirectory run, int keep, comm::Channel& channel);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  ~CheckpointWriter();

  /// Waits for what has been asked, and throws if it failed. The snapshot's memory is free again afterwards.
  void wait();
  /// The same, without waiting.
  void check();

  /// A snapshot with shares is written at once, on this thread, since that takes collectives.
  void save(Snapshot snapshot, std::int64_t step, Json state, std::optional<runs::Losses> losses);
  /// Makes the weights of the checkpoint of `step` the best ones, if `score` is the highest so far. `metric` says what
  /// was scored, and is empty for the default. Scores of another metric are forgotten.
  void offer_as_best(std::int64_t step, double score, const std::string& metric);
  /// Makes them model.safetensors, unless they are already.
  void finish(std::int64_t step);

 private:
  void then(std::function<void()> work);
  void write_checkpoint(const Snapshot& snapshot, std::int64_t step, const Json& state,
                        std::optional<runs::Losses> losses);
  Path weights_of(std::int64_t step) const;

  runs::RunDirectory run_;
  int keep_;
  comm::Channel& channel_;
  std::optional<std::int64_t> best_step_;
  std::string best_metric_;
  double best_score_ = -HUGE_VAL;
  std::future<void> last_;
};

}  // namespace gputrain::train
