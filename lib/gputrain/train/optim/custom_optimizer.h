#pragma once

#include "gputrain/train/ddp/replica.h"
#include "gputrain/train/setup.h"

namespace gputrain::train {

/// The user's torch::optim::Optimizer, over the whole master weights. Every rank makes the same update.
class CustomOptimizer {
 public:
  CustomOptimizer(const Setup& setup, const Replica& replica);

  /// The buckets must hold the gradients of the mean loss.
  void step(double lr, const std::vector<bool>& used);

  /// Its entries in a checkpoint's optimizer.safetensors.
  models::Tensors save() const;
  /// Rank 0 has what `save` gave. All ranks call it.
  void restore(const models::Tensors& saved);

 private:
  void check_weights() const;
  void find_lr_scales();
  /// The weights' names in the optimizer's order, by which LibTorch's archives match state and weights.
  std::string layout() const;

  const Setup& setup_;
  const Replica& replica_;
  Trainer::NamedTensors weights_;
  std::map<const void*, std::string> names_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
  std::vector<double> lr_scales_;  // by the optimizer's own groups
};

}  // namespace gputrain::train
