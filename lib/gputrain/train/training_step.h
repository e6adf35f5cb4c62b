#pragma once

#include "gputrain/data/compact_dataset.h"
#include "gputrain/train/micro_batches.h"
#include "gputrain/train/optim/optimizer.h"
#include "gputrain/train/optim/weight_average.h"
#include "gputrain/train/setup.h"

namespace gputrain::train {

/// The parts of a training step, in their order. All but `prepare` can be captured in a graph.
class TrainingStep {
 public:
  /// Each micro-batch goes through `expand`, if there is one.
  TrainingStep(const Setup& setup, data::Expand expand);

  const UpdateStrategy& strategy() const { return *strategy_; }
  Replica& replica() { return replica_; }
  Optimizer& optimizer() { return optimizer_; }
  /// Null without one.
  WeightAverage* average() { return average_ ? &*average_ : nullptr; }

  /// Seeds the generators and sets the learning rate.
  void prepare(const StepInput& input);
  /// The forward and backward passes.
  void compute_gradients(const StepInput& input);
  StepTotals reduce();
  void update(const StepTotals& reduced);
  void publish();

  /// Puts the average of the weights into the model, if there is one, or takes it out. All ranks call it.
  void show_average(bool shown);

  /// Forgets a step that ended in an exception before any of its work ran.
  void abandon() { reducer_.abandon(); }

  /// Every tensor on the device that a step may change. The buckets' weights come first.
  std::vector<torch::Tensor> state() const;

 private:
  const Setup& setup_;
  comm::Communicator& comm_;
  data::Expand expand_;
  MicroBatches micro_batches_;
  std::unique_ptr<UpdateStrategy> strategy_;
  Replica replica_;
  Reducer reducer_;
  Optimizer optimizer_;
  std::optional<WeightAverage> average_;
  std::int64_t number_ = 0;
};

}  // namespace gputrain::train
