#include "gputrain/train/optim/update_strategy.h"

namespace gputrain::train {

namespace {

/// The buckets hold only this rank's shares, so it updates all that is in them. Blocks gather their own weights.
class UpdateOfShares : public UpdateStrategy {
 public:
  using UpdateStrategy::UpdateStrategy;

  Reducer::Mode reduction() const override { return Reducer::Mode::by_block; }
  void sum_over_shards(const torch::Tensor& value) const override { comm_.all_reduce(value); }
};

}  // namespace

std::unique_ptr<UpdateStrategy> sharded_parameters_strategy(const Setup& setup) {
  return setup.shards ? std::make_unique<UpdateOfShares>(setup.group.communicator()) : nullptr;
}

}  // namespace gputrain::train
