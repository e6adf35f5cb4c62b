#pragma once

#include "gputrain/train/ddp/reducer.h"
#include "gputrain/train/setup.h"

namespace gputrain::train {

class Optimizer;

/// How the ranks share the work of an update. This class is the plain way: every rank gets all gradients, and updates
/// all weights. All ranks make each call.
class UpdateStrategy : public BucketStorage {
 public:
  using BucketStorage::BucketStorage;

  virtual Reducer::Mode reduction() const { return Reducer::Mode::all_reduce; }
  /// The part of a bucket's flat buffer that this rank updates.
  virtual torch::Tensor shard_of(const torch::Tensor& flat) const { return flat; }
  virtual void sum_over_shards(const torch::Tensor& /*value*/) const {}
  virtual void update(Optimizer& optimizer, const StepTotals& reduced) const;
  /// Gives every rank the new weights.
  virtual void publish(const std::vector<Bucket>& buckets) const;

  /// This rank's shard of one moment of the optimizer.
  virtual torch::Tensor allocate_moment(const Bucket& bucket) const;
  /// The moment of the whole bucket, on the device. Only rank 0 may rely on the result.
  virtual torch::Tensor whole_moment(const torch::Tensor& shard, const Bucket& /*bucket*/) const { return shard; }
  /// Whether that is the moment itself, and not a copy in a buffer that the next step needs.
  virtual bool has_whole_moments() const { return true; }
  /// Rank 0's `fill` writes a whole moment, of which every rank then has its shard.
  using Fill = std::function<void(const torch::Tensor&)>;
  virtual void load_moment(const torch::Tensor& shard, const Bucket& bucket, const Fill& fill) const;
};

inline bool runs_user_code_in_update(const Setup& setup) { return setup.make_optimizer || !setup.on_gradients.empty(); }

// Each of these is null unless it suits the run. The first that does is chosen.
std::unique_ptr<UpdateStrategy> sharded_parameters_strategy(const Setup& setup);
std::unique_ptr<UpdateStrategy> fused_cpu_strategy(const Setup& setup);
std::unique_ptr<UpdateStrategy> sharded_optimizer_strategy(const Setup& setup);

std::unique_ptr<UpdateStrategy> choose_strategy(const Setup& setup);
ReplicaOptions replica_options(const Setup& setup, const UpdateStrategy& strategy);

}  // namespace gputrain::train
