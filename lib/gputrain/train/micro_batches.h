#pragma once

#include "gputrain/train/setup.h"

namespace gputrain::train {

struct StepInput {
  /// This rank's share of `samples`.
  Batch batch;
  std::int64_t samples = 0;
  std::int64_t number = 0;
  double lr = 0;
  /// How many samples that share has, if the batch is ragged and so does not show it.
  std::optional<std::int64_t> ragged_share;
};

/// How a rank's share of a batch becomes forward passes.
class MicroBatches {
 public:
  explicit MicroBatches(const Setup& setup);

  /// What the steps' batches must be loaded from. A ragged batch cannot be cut later, so its micro-batches are loaded
  /// one by one, and their tensors follow each other in one list.
  std::shared_ptr<const Dataset> source(std::shared_ptr<const Dataset> dataset) const;
  /// None for an empty share.
  std::vector<Batch> split(const StepInput& input) const;
  std::int64_t passes_for(std::int64_t samples) const;

 private:
  std::int64_t limit_;
  int ranks_;
  bool has_batch_norm_;
  /// Synchronised batch norm makes collective calls, so then every rank makes as many passes as rank 0.
  bool in_lockstep_;
};

}  // namespace gputrain::train
