#include "gputrain/train/optim/optimizer.h"

#include "gputrain/train/optim/algorithm.h"
#include "gputrain/train/settings.h"

namespace gputrain::train {

using torch::Tensor;

namespace {

// The loss scale follows PyTorch's GradScaler, and clipping its clip_grad_norm_, so that runs can be compared.
constexpr double kFirstLossScale = 65536;
constexpr double kScaleGrowth = 2;
constexpr double kScaleBackoff = 0.5;
constexpr std::int64_t kScaleGrowthInterval = 2000;
constexpr double kClipEpsilon = 1e-6;

}  // namespace

Optimizer::Optimizer(const Setup& setup, const Replica& replica, const UpdateStrategy& strategy)
    : setup_(setup),
      replica_(replica),
      options_(setup.options),
      strategy_(strategy),
      device_(replica.communicator().device()),
      scales_loss_(setup.precision == torch::kFloat16),
      groups_(options_.groups),
      moment_names_(setup.make_optimizer ? std::vector<std::string>() : algorithm_of(options_).moment_names(options_)),
      moments_(moment_names_.size()) {
  check_trained_parameters(options_, replica.model());
  if (setup.make_optimizer) custom_.emplace(setup, replica);
  groups_.push_back({"*"});
  for (ParameterGroup& group : groups_) group.weight_decay = group.weight_decay.value_or(weight_decay_of(options_));
  for (auto& moment : moments_) {
    for (const Bucket& bucket : replica.buckets()) moment.push_back(strategy.allocate_moment(bucket));
  }
  const auto on_device = torch::device(device_).dtype(torch::kFloat32);
  steps_ = torch::zeros({std::ssize(replica.slots())}, on_device);
  inverse_batch_size_ = torch::full({}, 1.0 / static_cast<double>(options_.batch_size), on_device);
  loss_scale_ = torch::full({}, kFirstLossScale, on_device);
  good_steps_ = torch::zeros({}, on_device.dtype(torch::kInt32));
  if (!device_.is_cpu()) device_lr_ = torch::zeros({}, on_device);
  cut_pieces();
}

void Optimizer::prepare(std::int64_t number, double lr) {
  number_ = number;
  lr_ = lr;
  if (device_lr_.defined()) device_lr_.fill_(lr);
}

std::vector<Tensor> Optimizer::state() const {
  std::vector<Tensor> tensors = {steps_, loss_scale_, good_steps_};
  for (const auto& moment : moments_) tensors.insert(tensors.end(), moment.begin(), moment.end());
  return tensors;
}

// The pieces are one-dimensional, because LibTorch's fused optimizers go wrong, silently, where strides differ.
void Optimizer::cut_pieces() {
  for (std::size_t index = 0; index < replica_.slots().size(); ++index) {
    const Slot& slot = replica_.slots()[index];
    const Bucket& bucket = replica_.buckets()[slot.bucket];
    const Tensor shard = strategy_.shard_of(bucket.weights);
    const std::int64_t begin = std::max(slot.offset, shard.storage_offset());
    const std::int64_t count =
        std::min(slot.offset + slot.weights.numel(), shard.storage_offset() + shard.numel()) - begin;
    if (count <= 0) continue;
    Piece piece{index, group_of(options_, slot.names), &bucket, bucket.weights.narrow(0, begin, count),
                bucket.gradients.narrow(0, begin, count)};
    piece.step = steps_[static_cast<std::int64_t>(index)];
    for (const auto& moment : moments_)
      piece.moments.push_back(moment[slot.bucket].narrow(0, begin - shard.storage_offset(), count));
    pieces_.push_back(std::move(piece));
  }
}

Tensor Optimizer::gradient_norm() const {
  // On the CPU, a float32 sum over millions of squares is off in the fourth digit.
  const auto type = device_.is_cpu() ? std::optional(torch::kFloat64) : std::nullopt;
  Tensor squares = torch::zeros({1}, torch::device(device_).dtype(torch::kFloat64));
  for (const Bucket& bucket : replica_.buckets()) {
    const Tensor norm = at::linalg_vector_norm(strategy_.shard_of(bucket.gradients), 2, std::nullopt, false, type);
    squares += norm.to(torch::kFloat64).square();
  }
  strategy_.sum_over_shards(squares);
  return squares.sqrt().squeeze();
}

void Optimizer::divide_gradients(const Tensor& divisor) const {
  for (const Bucket& bucket : replica_.buckets()) bucket.gradients.div_(divisor);
}

void Optimizer::show_gradients(const StepTotals& reduced) const {
  Trainer::NamedTensors gradients;
  for (std::size_t index = 0; index < reduced.used.size(); ++index) {
    const Slot& slot = replica_.slots()[index];
    if (reduced.used[index]) gradients.insert(slot.name, slot.gradient.variable_data());
  }
  for (const auto& callback : setup_.on_gradients) callback(number_, gradients);
}

void Optimizer::update_group(std::size_t group, const StepTotals& reduced, const Tensor& divisor, const Tensor& skip) {
  const double scale = groups_[group].lr_scale;
  Update blank{
      .lr = lr_ * scale, .weight_decay = *groups_[group].weight_decay, .grad_scale = divisor, .found_inf = skip};
  if (device_lr_.defined()) blank.lr = scale == 1 ? device_lr_ : device_lr_ * scale;
  blank.moments.resize(moments_.size());
  std::map<torch::Dtype, Update> updates;
  for (const Piece& piece : pieces_) {
    if (piece.group != group || !reduced.used[piece.slot]) continue;
    Update& update = updates.try_emplace(piece.weights.scalar_type(), blank).first->second;
    update.weights.push_back(piece.weights);
    update.gradients.push_back(piece.gradients);
    update.steps.push_back(piece.step);
    for (std::size_t moment = 0; moment < moments_.size(); ++moment)
      update.moments[moment].push_back(piece.moments[moment]);
  }
  for (const auto& [dtype, update] : updates) algorithm_of(options_).apply(update, options_);
}

void Optimizer::step(const StepTotals& reduced) {
  Tensor divisor = reduced.weight() * gradient_factor();
  Tensor skip = ~reduced.loss_sum().isfinite();
  const auto holds = [&](const Tensor& condition) {
    const comm::Channel::Waiting waiting(replica_.communicator().channel());
    return condition.item<bool>();
  };
  if (!setup_.on_gradients.empty() && holds(~skip & (reduced.weight() > 0)) &&
      (!scales_loss_ || holds(gradient_norm().isfinite()))) {
    divide_gradients(std::exchange(divisor, torch::ones_like(divisor)));
    show_gradients(reduced);
  }
  if (scales_loss_ || options_.clip_norm > 0) {
    const Tensor norm = gradient_norm();
    // Without a loss scale, a gradient that is not finite is let through, so that the next loss stops the run.
    if (scales_loss_) skip = skip | ~norm.isfinite();
    if (options_.clip_norm > 0) divisor = divisor * ((norm / divisor + kClipEpsilon) / options_.clip_norm).clamp_min(1);
  }
  if (scales_loss_) {
    at::_amp_update_scale_(loss_scale_, good_steps_, skip.to(torch::kFloat32), kScaleGrowth, kScaleBackoff,
                           kScaleGrowthInterval);
    reduced.totals[StepTotals::kLossScale].copy_(loss_scale_);
  }
  skip = skip | (reduced.weight() <= 0);
  steps_.add_((reduced.totals.narrow(0, StepTotals::kUsers, steps_.numel()) > 0) & ~skip);
  if (custom_) {
    if (holds(skip)) return;
    divide_gradients(divisor);
    return custom_->step(lr_, reduced.used);
  }
  divisor = divisor.to(torch::kFloat32);
  skip = skip.to(torch::kFloat32);
  for (std::size_t group = 0; group < groups_.size(); ++group) update_group(group, reduced, divisor, skip);
}

}  // namespace gputrain::train
