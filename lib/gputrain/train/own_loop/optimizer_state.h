#pragma once

#include <torch/optim/optimizer.h>

#include "gputrain/models/tensor_file.h"

namespace gputrain::train {

/// The state of one of LibTorch's own optimizers, by the names of its parameters. LibTorch's archive goes by their
/// positions and addresses, which a changed program would mix up in silence.
class OptimizerState {
 public:
  /// Throws an InputError for another kind of optimizer, or if it trains a tensor that is not among `weights`.
  OptimizerState(std::string name, torch::optim::Optimizer& optimizer, const models::Tensors& weights);

  /// Such as "Adam".
  const std::string& kind() const { return kind_; }
  /// The options of each group, as they were at the start.
  const std::string& settings() const { return settings_; }
  /// Throws if it has got parameters that it would not have at the start of a resumed run.
  void check_unchanged() const;

  /// Adds the tensors themselves, and no copies.
  void save(models::Tensors& file) const;
  /// A learning rate that the program now starts from another value keeps the decay that it has had.
  void load(const models::Tensors& file) const;

 private:
  std::string rate_key(std::size_t group) const;

  std::string name_;
  torch::optim::Optimizer& optimizer_;
  std::string kind_;
  std::string settings_;
  std::vector<double> first_rates_;
  /// Each with the start of its keys in the file.
  std::vector<std::pair<std::string, torch::Tensor>> parameters_;
};

}  // namespace gputrain::train
