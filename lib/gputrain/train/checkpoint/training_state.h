#pragma once

#include <future>
#include <map>
#include <string>

#include "gputrain/data/sampler.h"
#include "gputrain/models/tensor_file.h"
#include "gputrain/train/checkpoint/share_stream.h"
#include "gputrain/train/stepper.h"

namespace gputrain::train {

/// A run's tensors at one step, on the host, under the names that they have in a checkpoint's three files.
struct Snapshot {
  models::Tensors model;
  models::Tensors optimizer;
  models::Tensors state;
  /// Of the file that holds `model`.
  models::Metadata metadata;
  /// The names in `model` that must be finite.
  std::vector<std::string> parameters;
  /// The writer runs this first. It makes, or on a GPU waits for, the copies that could be left until the next update.
  std::packaged_task<void()> complete;
  /// Null unless the parameters are sharded. Then it has the values of those tensors, and all ranks must close it.
  std::shared_ptr<ShareStream> shares;
};

/// Moves a run's state between the ranks and rank 0's host memory. All ranks make each call.
class TrainingState {
 public:
  TrainingState(const Setup& setup, Stepper& stepper)
      : setup_(setup),
        stepper_(stepper),
        strategy_(stepper.strategy()),
        replica_(stepper.replica()),
        optimizer_(stepper.optimizer()) {}

  /// Flat copies into memory that is used again by the next call; empty except on rank 0.
  Snapshot capture(std::int64_t step, Position position, double lr);

  /// Rank 0 reads the checkpoint. Its optimizer state is left out if it is another optimizer's.
  void restore(const Path& checkpoint, bool with_optimizer);

  std::int64_t bytes() const;

 private:
  torch::Tensor buffer_for(const std::string& key, const torch::Tensor& source);
  torch::Tensor copy_of(const std::string& key, const torch::Tensor& source);
  /// Pairs of a copy and its source.
  using Copies = std::vector<std::pair<torch::Tensor, torch::Tensor>>;
  std::packaged_task<void()> copy_on_writer_thread(Copies copies);
  std::packaged_task<void()> copy_on_side_stream(const Copies& copies);
  /// Adds the weights and the moments of one bucket.
  void capture_bucket(std::size_t index, Snapshot& snapshot, Copies& later);
  /// The same for sharded parameters, frozen ones included.
  void offer_shares(Snapshot& snapshot);
  /// Fills this rank's shard of something that has a value for each weight. Rank 0's `source` gives it by the slot, or
  /// an undefined tensor for zeros.
  void load_moment(const torch::Tensor& shard, const Bucket& bucket,
                   const std::function<torch::Tensor(const Slot&)>& source);
  void restore_average(const models::Tensors& model);
  void restore_model(const models::Tensors& saved);
  void restore_optimizer(const models::Tensors& saved);
  void restore_registered(const models::Tensors& saved);

  const Setup& setup_;
  Stepper& stepper_;
  const UpdateStrategy& strategy_;
  Replica& replica_;
  Optimizer& optimizer_;
  std::map<std::string, torch::Tensor> copies_;
  std::shared_ptr<c10::Event> copied_;
};

}  // namespace gputrain::train
