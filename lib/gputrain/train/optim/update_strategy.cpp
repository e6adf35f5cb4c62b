#include "gputrain/train/optim/update_strategy.h"

#include "gputrain/train/optim/optimizer.h"

namespace gputrain::train {

using torch::Tensor;

namespace {

void check_combinations(const Setup& setup) {
  const TrainerOptions& options = setup.options;
  if (options.graph && runs_user_code_in_update(setup)) {
    throw InputError("a graph cannot replay a custom optimizer or an on_gradients callback",
                     "switch TrainerOptions::graph off, or leave out --graph");
  }
  if (options.shard_parameters && runs_user_code_in_update(setup)) {
    throw InputError(
        "a custom optimizer or an on_gradients callback gets whole tensors, which shard_parameters rules out",
        "use sgd, adam or adamw, with groups and clip_norm, or leave the parameters whole");
  }
  if (setup.make_optimizer && options.shard_optimizer.value_or(false)) {
    throw InputError("a custom optimizer gets whole tensors, so its state cannot be sharded",
                     "leave shard_optimizer unset, or use sgd, adam or adamw");
  }
  if (setup.make_optimizer && !options.groups.empty()) {
    throw InputError("TrainerOptions::groups does not apply to a custom optimizer",
                     "give the optimizer parameter groups of its own");
  }
}

}  // namespace

void UpdateStrategy::update(Optimizer& optimizer, const StepTotals& reduced) const { optimizer.step(reduced); }

void UpdateStrategy::publish(const std::vector<Bucket>& buckets) const {
  for (const Bucket& bucket : buckets) {
    if (bucket.working.defined()) bucket.working.copy_(bucket.weights);
  }
}

Tensor UpdateStrategy::allocate_moment(const Bucket& bucket) const {
  return allocate(shard_of(bucket.weights).numel(), bucket.weights.scalar_type());
}

// Between steps the gradients' buffer is free. Its padding stays zero, as the moments' is.
void UpdateStrategy::load_moment(const Tensor& shard, const Bucket& bucket, const Fill& fill) const {
  const Tensor whole = bucket.gradients.zero_();
  if (comm_.rank() == 0) fill(whole);
  comm_.broadcast(whole);
  shard.copy_(shard_of(whole));
}

std::unique_ptr<UpdateStrategy> choose_strategy(const Setup& setup) {
  check_combinations(setup);
  for (const auto make : {sharded_parameters_strategy, fused_cpu_strategy, sharded_optimizer_strategy}) {
    if (auto strategy = make(setup)) return strategy;
  }
  return std::make_unique<UpdateStrategy>(setup.group.communicator());
}

ReplicaOptions replica_options(const Setup& setup, const UpdateStrategy& strategy) {
  const bool halves = setup.group.device().is_cpu() ? setup.options.fused_cpu && setup.precision == torch::kBFloat16
                                                    : setup.options.half_weights && setup.precision != torch::kFloat32;
  return {.sync_batch_norm = setup.options.sync_batch_norm,
          .masters = true,
          .half_weights = halves && !setup.shards ? std::optional(setup.precision) : std::nullopt,
          .split_into_buckets = strategy.reduction() != Reducer::Mode::none,
          .broadcast_frozen = !setup.options.skip_frozen,
          .shards = setup.shards.get()};
}

}  // namespace gputrain::train
