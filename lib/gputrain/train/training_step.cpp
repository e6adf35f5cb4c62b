#include "gputrain/train/training_step.h"

#include "gputrain/core/log.h"
#include "gputrain/core/random.h"
#include "gputrain/kernels/gradient_hook.h"
#include "gputrain/train/autocast.h"
#include "gputrain/train/logged_values.h"
#include "gputrain/train/shards/sharded_parameters.h"

namespace gputrain::train {

namespace {

using torch::Tensor;

constexpr std::int64_t kAllRanks = -1;

void seed_generators(torch::Device device, std::uint64_t seed) {
  for (const torch::Device each : {torch::Device(torch::kCPU), device}) {
    at::Generator generator = at::globalContext().defaultGenerator(each);
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
    if (device.is_cpu()) return;
  }
}

std::int64_t gradient_arrivals(const Replica& replica) {
  std::int64_t sum = 0;
  for (const Slot& slot : replica.slots()) {
    if (const auto* hook = kernels::GradientHook::of(slot.parameter)) sum += hook->calls;
  }
  return sum;
}

}  // namespace

TrainingStep::TrainingStep(const Setup& setup, data::Expand expand)
    : setup_(setup),
      comm_(setup.group.communicator()),
      expand_(std::move(expand)),
      micro_batches_(setup),
      strategy_(choose_strategy(setup)),
      replica_(setup.group, setup.model, replica_options(setup, *strategy_), *strategy_),
      reducer_(replica_, strategy_->reduction(), setup.options.compress_gradients),
      optimizer_(setup, replica_, *strategy_) {
  if (setup.options.ema_decay > 0) average_.emplace(replica_, *strategy_, setup.options.ema_decay);
}

void TrainingStep::prepare(const StepInput& input) {
  // The random state is then no more than the seed and the step, on any number of ranks.
  seed_generators(comm_.device(),
                  core::derive_seed(setup_.options.seed, core::Stream::step, {input.number, comm_.rank()}));
  number_ = input.number;
  optimizer_.prepare(input.number, input.lr);
}

void TrainingStep::compute_gradients(const StepInput& input) {
  reducer_.begin();
  const Tensor factor = optimizer_.gradient_factor();
  std::vector<Batch> parts = micro_batches_.split(input);
  for (Batch& unexpanded : parts) {
    comm_.channel().enter("forward", false);
    if (setup_.shards) setup_.shards->begin(ShardedParameters::Pass::training);
    const Batch part = expand_ ? expand_(unexpanded) : unexpanded;
    const bool is_checked = input.number == 1 && &unexpanded == &parts.front() && comm_.rank() == 0;
    const std::int64_t arrived = is_checked ? gradient_arrivals(replica_) : 0;
    const Loss loss = [&] {
      const Autocast autocast(comm_.device(), setup_.precision);
      return setup_.loss(part);
    }();
    if (is_checked && gradient_arrivals(replica_) != arrived && loss.sum.requires_grad()) {
      core::log_warning("the loss function calls `backward`, so that gradient is added to the loss's own",
                        "leave `backward` to the Trainer, and take derivatives with torch::autograd::grad");
    }
    comm_.channel().enter("backward", false);
    reducer_.backward(loss, factor, &unexpanded == &parts.back());
  }
}

StepTotals TrainingStep::reduce() {
  comm_.channel().enter("the gradients' reduction", false);
  return reducer_.finish();
}

void TrainingStep::update(const StepTotals& reduced) {
  comm_.channel().enter("the update", false);
  const torch::NoGradGuard no_grad;
  // Noise that the user's code adds must be the same on all ranks, or their weights would drift apart.
  if (runs_user_code_in_update(setup_))
    seed_generators(comm_.device(), core::derive_seed(setup_.options.seed, core::Stream::step, {number_, kAllRanks}));
  strategy_->update(optimizer_, reduced);
  if (average_) average_->update();
}

void TrainingStep::show_average(bool shown) {
  if (!average_ || !average_->has_started() || average_->is_in_model() == shown) return;
  optimizer_.wait_for_snapshot();
  average_->swap();
}

void TrainingStep::publish() {
  const torch::NoGradGuard no_grad;
  strategy_->publish(replica_.buckets());
}

std::vector<Tensor> TrainingStep::state() const {
  std::vector<Tensor> tensors;
  for (const Bucket& bucket : replica_.buckets()) tensors.push_back(bucket.weights);
  for (const Bucket& bucket : replica_.buckets()) {
    if (bucket.working.defined()) tensors.push_back(bucket.working);
  }
  tensors.push_back(replica_.flat_buffers());
  std::ranges::copy(optimizer_.state(), std::back_inserter(tensors));
  if (average_) std::ranges::copy(average_->shards(), std::back_inserter(tensors));
  for (const auto& [name, tensor] : setup_.tensors) {
    if (!tensor.is_cpu()) tensors.push_back(tensor);
  }
  tensors.push_back(setup_.values->totals());
  return tensors;
}

}  // namespace gputrain::train
