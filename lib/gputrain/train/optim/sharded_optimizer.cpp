#include "gputrain/train/optim/update_strategy.h"

namespace gputrain::train {

namespace {

using torch::Tensor;

/// Each rank has the optimizer's state for one range of every bucket, and updates that range.
class ShardedOptimizer : public UpdateStrategy {
 public:
  explicit ShardedOptimizer(const Setup& setup)
      : UpdateStrategy(setup.group.communicator()), needs_whole_gradients_(!setup.on_gradients.empty()) {}

  Reducer::Mode reduction() const override {
    return needs_whole_gradients_ ? Reducer::Mode::all_reduce : Reducer::Mode::reduce_scatter;
  }
  Tensor shard_of(const Tensor& flat) const override { return flat.view({comm_.size(), -1})[comm_.rank()]; }
  void sum_over_shards(const Tensor& value) const override { comm_.all_reduce(value); }

  void publish(const std::vector<Bucket>& buckets) const override {
    for (const Bucket& bucket : buckets) comm_.all_gather(bucket.weights, shard_of(bucket.weights));
    UpdateStrategy::publish(buckets);
  }

  bool has_whole_moments() const override { return false; }
  Tensor whole_moment(const Tensor& shard, const Bucket& bucket) const override {
    comm_.all_gather(bucket.gradients, shard);  // between steps that buffer is free
    return bucket.gradients;
  }

 private:
  bool needs_whole_gradients_;
};

}  // namespace

std::unique_ptr<UpdateStrategy> sharded_optimizer_strategy(const Setup& setup) {
  if (setup.group.size() == 1 || !setup.options.shard_optimizer.value_or(setup.group.device().is_cpu())) return nullptr;
  return setup.make_optimizer ? nullptr : std::make_unique<ShardedOptimizer>(setup);
}

}  // namespace gputrain::train
