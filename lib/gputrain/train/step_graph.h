#pragma once

#include <optional>

#include "gputrain/train/replay_check.h"
#include "gputrain/train/training_step.h"

namespace gputrain::train {

/// What is known of the batches beforehand.
struct BatchShapes {
  /// The samples of every batch but an epoch's last.
  std::int64_t samples = 0;
  /// Whether equally many samples always give the same shapes. If not, the ranks compare notes at each step.
  bool are_fixed = false;
};

/// Replays training steps from a graph, once a few eager steps have warmed LibTorch up and one replay has proved to be
/// the same as an eager step. NCCL needs all ranks to replay or none, so they make each call and each decision
/// together.
class StepGraph {
 public:
  StepGraph(const Setup& setup, TrainingStep& step, BatchShapes shapes);

  enum class Plan { eager, warm_up, replay };
  /// How to make this step. It captures the graph when that is due.
  Plan plan(const StepInput& input);

  /// Calls `eagerly`, which makes the step and returns the host's copy of its totals.
  void warm_up(const StepInput& input, const std::function<torch::Tensor()>& eagerly);
  /// Returns the totals, on the device.
  torch::Tensor replay(const StepInput& input);

  /// Call it before an evaluation.
  void end_epoch();

 private:
  std::vector<std::int64_t> signature_of(const Batch& batch) const;
  void capture(const StepInput& input);
  bool try_capture(StepInput input, bool dry_run);
  void check();
  /// Gives up, and returns false, if any rank has an objection.
  bool agree(const std::string& objection);
  void release();

  const Setup& setup_;
  TrainingStep& step_;
  comm::Communicator& comm_;
  device::Accelerator& accelerator_;
  BatchShapes shapes_;
  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  std::vector<std::int64_t> signature_;
  int warm_steps_ = 0;
  std::optional<ReferenceStep> reference_;
  bool checked_ = false;
  bool given_up_ = false;
  bool is_large_ = false;

  Batch inputs_;
  // Two graphs, so that a checkpoint's copy can run beside the first.
  std::unique_ptr<device::Graph> gradients_, update_;
  StepTotals reduced_;
};

}  // namespace gputrain::train
