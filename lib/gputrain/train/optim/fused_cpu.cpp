#include <ATen/Parallel.h>

#include "gputrain/comm/shared_memory.h"
#include "gputrain/kernels/fused_update.h"
#include "gputrain/train/optim/optimizer.h"

namespace gputrain::train {

namespace {

using torch::Tensor;

constexpr std::int64_t kBlock = 16;              // the kernel's width; slots are padded to a multiple of it
constexpr std::int64_t kBlocksPerThread = 4096;  // fewer are not worth waking a thread

/// CPU ranks on one machine share one copy of the weights and of the optimizer's state. Each sums all ranks' gradients
/// for its range, updates it and writes the bfloat16 weights, in one pass over memory.
class FusedCpu : public UpdateStrategy {
 public:
  explicit FusedCpu(const Setup& setup) : UpdateStrategy(setup.group.communicator()), options_(setup.options) {}

  Tensor allocate(std::int64_t length, torch::Dtype dtype) const override {
    const auto bytes = length * static_cast<std::int64_t>(c10::elementSize(dtype));
    return comm::share_memory(comm_.channel(), comm_.rank(), comm_.size(), bytes).view(dtype);
  }
  // A row for each rank. Gradients of 16-bit weights stay in 16 bits, which is exact unless they are accumulated.
  Tensor allocate_gradients(std::int64_t length, torch::Dtype master, torch::Dtype working) const override {
    return shard_of(allocate(length * comm_.size(), options_.micro_batch == 0 ? working : master));
  }
  void broadcast_weights(const Bucket& bucket) const override {
    if (bucket.working.defined() && comm_.rank() == 0) bucket.working.copy_(bucket.weights);
  }
  bool can_keep_parameters() const override { return false; }

  Reducer::Mode reduction() const override { return Reducer::Mode::none; }
  Tensor shard_of(const Tensor& flat) const override { return flat.view({comm_.size(), -1})[comm_.rank()]; }
  void publish(const std::vector<Bucket>& /*buckets*/) const override { comm_.barrier(); }

  Tensor allocate_moment(const Bucket& bucket) const override {
    return shard_of(allocate(bucket.weights.numel(), torch::kFloat32));
  }
  Tensor whole_moment(const Tensor& shard, const Bucket& bucket) const override {
    return shard.as_strided({bucket.weights.numel()}, {1}, 0);
  }
  void load_moment(const Tensor& shard, const Bucket& bucket, const Fill& fill) const override {
    if (comm_.rank() == 0) fill(whole_moment(shard, bucket));
  }

  void update(Optimizer& optimizer, const StepTotals& reduced) const override {
    const double* totals = reduced.totals.const_data_ptr<double>();
    if (!std::isfinite(totals[StepTotals::kLossSum]) || totals[StepTotals::kWeight] <= 0) return;
    auto* steps = optimizer.steps().data_ptr<float>();
    for (std::size_t slot = 0; slot < reduced.used.size(); ++slot) steps[slot] += reduced.used[slot] ? 1 : 0;
    const double divisor = totals[StepTotals::kWeight] * *optimizer.gradient_factor().const_data_ptr<float>();
    const bool adam = options_.optimizer != "sgd";
    for (const Optimizer::Piece& piece : optimizer.pieces()) {
      if (!reduced.used[piece.slot]) continue;
      const ParameterGroup& group = optimizer.group(piece.group);
      apply({adam, options_.optimizer == "adamw", static_cast<float>(optimizer.learning_rate() * group.lr_scale),
             static_cast<float>(*group.weight_decay), adam ? options_.beta1 : options_.momentum, options_.beta2,
             static_cast<float>(options_.eps), steps[piece.slot], static_cast<float>(1 / divisor)},
            piece);
    }
  }

 private:
  void apply(const kernels::UpdateRule& rule, const Optimizer::Piece& piece) const {
    const Bucket& bucket = *piece.bucket;
    const std::int64_t width = bucket.gradients.element_size();
    const auto* first_row = static_cast<const char*>(bucket.gradients.storage().data());
    auto* halves = bucket.working.defined() ? static_cast<std::uint16_t*>(bucket.working.data_ptr()) : nullptr;
    const std::int64_t blocks = (piece.weights.numel() + kBlock - 1) / kBlock;
    at::parallel_for(0, blocks, kBlocksPerThread, [&](std::int64_t first, std::int64_t last) {
      const std::int64_t from = first * kBlock;
      const std::int64_t in_bucket = piece.weights.storage_offset() + from;
      const auto moment = [&](std::size_t index) {
        return index < piece.moments.size() ? piece.moments[index].data_ptr<float>() + from : nullptr;
      };
      kernels::fused_update(
          rule, {(last - first) * kBlock, first_row + in_bucket * width, bucket.gradients.numel() * width, comm_.size(),
                 width == 2, piece.weights.data_ptr<float>() + from, moment(0), moment(1),
                 halves != nullptr ? halves + in_bucket : nullptr});
    });
  }

  const TrainerOptions& options_;
};

}  // namespace

std::unique_ptr<UpdateStrategy> fused_cpu_strategy(const Setup& setup) {
  const TrainerOptions& options = setup.options;
  const auto is_float = [](const Tensor& parameter) { return parameter.scalar_type() == torch::kFloat32; };
  const bool is_wanted = options.fused_cpu && options.shard_optimizer.value_or(true) && !options.compress_gradients;
  const bool can_share = setup.group.device().is_cpu() && setup.group.backend() == "shm";
  // Clipping, a loss scale and the user's code need the summed gradients before any update.
  const bool is_one_pass =
      setup.precision != torch::kFloat16 && options.clip_norm == 0 && !runs_user_code_in_update(setup);
  const bool has_kernel =
      kernels::has_fused_update(options.optimizer) && std::ranges::all_of(setup.model->parameters(), is_float);
  return is_wanted && can_share && is_one_pass && has_kernel ? std::make_unique<FusedCpu>(setup) : nullptr;
}

}  // namespace gputrain::train
