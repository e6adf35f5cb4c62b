#pragma once

#include "gputrain/train/trainer.h"

namespace gputrain::train {

class LoggedValues;
class ShardedParameters;

/// Everything that the user has handed to a Trainer.
struct Setup {
  struct CustomState {
    std::function<std::string()> save;
    std::function<void(const std::string&)> load;
  };

  Group& group;
  std::shared_ptr<torch::nn::Module> model;
  Trainer::LossFunction loss;
  TrainerOptions options;
  /// The type that autocast uses; float32 for none.
  torch::Dtype precision = torch::kFloat32;
  Trainer::MetricsFunction metrics;
  std::map<std::string, std::string> weights_metadata;
  std::map<std::string, torch::Tensor> tensors;
  std::map<std::string, CustomState> custom;
  std::vector<std::function<void(std::int64_t)>> on_step;
  std::vector<std::function<void(std::int64_t, const Trainer::Metrics&)>> on_evaluation;
  std::vector<std::function<void(std::int64_t, const Trainer::NamedTensors&)>> on_gradients;
  Trainer::Schedule schedule;
  std::string optimizer_name;  ///< Of a custom one.
  Trainer::OptimizerFactory make_optimizer;
  /// Null unless the parameters are sharded.
  std::shared_ptr<ShardedParameters> shards;
  /// Counts the Trainers of this process, and is the same on all ranks.
  std::int64_t id = 0;
  std::shared_ptr<LoggedValues> values;
  /// While callbacks run, whether one has asked to finish.
  mutable std::optional<bool> wants_finish;
};

}  // namespace gputrain::train
