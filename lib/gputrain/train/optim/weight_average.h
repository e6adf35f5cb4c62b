#pragma once

#include "gputrain/train/optim/update_strategy.h"

namespace gputrain::train {

/// The exponential moving average of the trained weights, as PyTorch's AveragedModel keeps it: it starts as the
/// weights after the first step. It is sharded like a moment of the optimizer.
class WeightAverage {
 public:
  WeightAverage(const Replica& replica, const UpdateStrategy& strategy, double decay);

  /// After each update.
  void update();
  /// Exchanges the average and the weights, so that the model computes with the other one. All ranks call it.
  void swap();

  bool has_started() const { return has_started_; }
  void mark_restored() { has_started_ = true; }
  bool is_in_model() const { return is_in_model_; }
  /// By bucket.
  const std::vector<torch::Tensor>& shards() const { return shards_; }

 private:
  const Replica& replica_;
  const UpdateStrategy& strategy_;
  double decay_;
  std::vector<torch::Tensor> shards_;
  bool has_started_ = false;
  bool is_in_model_ = false;
};

}  // namespace gputrain::train
