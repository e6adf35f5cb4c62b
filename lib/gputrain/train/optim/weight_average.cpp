#include "gputrain/train/optim/weight_average.h"

namespace gputrain::train {

WeightAverage::WeightAverage(const Replica& replica, const UpdateStrategy& strategy, double decay)
    : replica_(replica), strategy_(strategy), decay_(decay) {
  for (const Bucket& bucket : replica.buckets()) shards_.push_back(strategy.allocate_moment(bucket));
}

void WeightAverage::update() {
  for (std::size_t index = 0; index < shards_.size(); ++index) {
    const torch::Tensor weights = strategy_.shard_of(replica_.buckets()[index].weights);
    has_started_ ? shards_[index].lerp_(weights, 1 - decay_) : shards_[index].copy_(weights);
  }
  has_started_ = true;
}

void WeightAverage::swap() {
  const torch::NoGradGuard no_grad;
  replica_.communicator().barrier();  // ranks that share their weights may still be reading them
  for (std::size_t index = 0; index < shards_.size(); ++index) {
    const Bucket& bucket = replica_.buckets()[index];
    const torch::Tensor weights = strategy_.shard_of(bucket.weights);
    const torch::Tensor earlier = weights.clone();
    weights.copy_(shards_[index]);
    shards_[index].copy_(earlier);
    if (bucket.working.defined()) strategy_.shard_of(bucket.working).copy_(weights);
  }
  strategy_.publish(replica_.buckets());
  is_in_model_ = !is_in_model_;
}

}  // namespace gputrain::train
