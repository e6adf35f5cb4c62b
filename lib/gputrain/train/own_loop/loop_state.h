#pragma once

#include "gputrain/runs/checkpoints.h"
#include "gputrain/train/checkpoint/training_state.h"
#include "gputrain/train/own_loop/optimizer_state.h"
#include "gputrain/train/own_loop/unsaved_training.h"
#include "gputrain/train/run.h"

namespace gputrain::train {

/// Moves the objects of a Run, and the default generators, between the ranks and a checkpoint. Weights and optimizers
/// are rank 0's. Of all else, each rank gets its own back. All ranks make each call.
class LoopState {
 public:
  /// Throws an InputError for an object that cannot be saved.
  LoopState(Group& group, std::vector<Run::Object> objects);

  /// What a checkpoint's manifest must hold for `restore`.
  Json record() const;
  /// What a resumed run must have in common with its checkpoint, by name. All values are text.
  Json settings() const;
  /// The bytes of the weights.
  std::int64_t weight_bytes() const;
  void check_unchanged() const;
  /// Nothing if the program saves state with functions of its own, which may cover any model or optimizer.
  std::optional<UnsavedTraining> watch_unsaved() const;

  /// Empty except on rank 0.
  Snapshot capture();
  /// An object that `record` does not have is left as it is.
  void restore(const runs::Checkpoint& checkpoint, const Json& record, bool with_generators);

 private:
  /// Those of the objects in `kinds`, under their names in the model.safetensors of such a checkpoint.
  models::Tensors model_tensors(const Json& kinds) const;
  /// Whether it is one tensor in state.safetensors.
  bool is_value(const Run::Object& object) const;

  Group& group_;
  std::vector<Run::Object> objects_;
  /// The kind of each object, by name.
  Json kinds_ = Json::object();
  std::vector<std::pair<std::string, OptimizerState>> optimizers_;
  /// The parameters, and the tensors that are trained.
  models::Tensors weights_;
  bool has_warned_ = false;
};

}  // namespace gputrain::train
