#include "gputrain/train/ddp/replica.h"

#include <fmt/ranges.h>
#include <set>
#include <torch/nn.h>

#include "gputrain/models/batch_norm.h"
#include "gputrain/train/ddp/agreement.h"
#include "gputrain/train/shards/parameter_share.h"

namespace gputrain::train {

namespace {

using torch::Tensor;

// Elements. Every slot and every rank's range then starts on a cache line.
constexpr std::int64_t kAlignment = 32;

std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

std::vector<const torch::nn::Module*> modules_of(const torch::nn::Module& model) {
  std::vector<const torch::nn::Module*> modules = {&model};
  for (const auto& module : model.modules(false)) modules.push_back(module.get());
  return modules;
}

bool is_stock_batch_norm(const torch::nn::Module& module) {
  using namespace torch::nn;  // NOLINT(google-build-using-namespace)
  return module.as<BatchNorm1dImpl>() != nullptr || module.as<BatchNorm2dImpl>() != nullptr ||
         module.as<BatchNorm3dImpl>() != nullptr;
}

torch::Dtype own_dtype_of(const Tensor& tensor) {
  const ParameterShare* share = ParameterShare::of(tensor);
  return share != nullptr ? share->own_dtype() : tensor.scalar_type();
}

std::int64_t values_kept_of(const Tensor& parameter) {
  const ParameterShare* share = ParameterShare::of(parameter);
  return share != nullptr ? share->length() : parameter.numel();
}

void synchronize_batch_norm(torch::nn::Module& model, Group* group) {
  for (const auto& item : model.named_modules("", false)) {
    if (auto* norm = item.value()->as<BatchNormImpl>()) {
      norm->synchronize(group == nullptr ? std::function<void(Tensor&)>()
                                         : [group](Tensor& sums) { group->all_reduce(sums); });
    } else if (group != nullptr && is_stock_batch_norm(*item.value())) {
      throw InputError(item.key() + " is a torch::nn batch norm, which cannot be synchronised",
                       "use gputrain::BatchNorm in its place");
    }
  }
}

}  // namespace

std::vector<TrainedParameter> trained_parameters(const torch::nn::Module& model) {
  std::vector<TrainedParameter> trained;
  std::map<const void*, std::size_t> places;
  for (const auto& item : model.named_parameters()) {
    if (!item->defined() || !item->requires_grad()) continue;
    if (item->is_complex())
      throw InputError(item.key() + " is complex", "keep it as real numbers, and use view_as_complex in `forward`");
    const auto [place, is_new] = places.try_emplace(item->unsafeGetTensorImpl(), trained.size());
    if (is_new) trained.push_back({.tensor = item.value()});
    trained[place->second].names.push_back(item.key());
  }
  if (trained.empty())
    throw InputError("the model has no parameter to train", "register its parameters, and freeze fewer of them");
  return trained;
}

std::vector<std::string> describe_model(const torch::nn::Module& model) {
  std::vector<std::string> lines;
  for (const auto& named : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : named) {
      if (!item->defined()) continue;
      lines.push_back(fmt::format("{} {} [{}]{}", item.key(), c10::toString(own_dtype_of(*item)),
                                  fmt::join(item->sizes().vec(), ", "), item->requires_grad() ? "" : " fixed"));
    }
  }
  return lines;
}

std::set<const void*> half_precision_parameters(const torch::nn::Module& model) {
  std::map<const void*, int> owners;
  std::set<const void*> chosen;
  for (const torch::nn::Module* module : modules_of(model)) {
    for (const Tensor& parameter : module->parameters(false)) {
      const bool computes_in_half =
          module->as<torch::nn::LinearImpl>() != nullptr || module->as<torch::nn::Conv2dImpl>() != nullptr;
      if (computes_in_half && own_dtype_of(parameter) == torch::kFloat32)
        chosen.insert(parameter.unsafeGetTensorImpl());
      if (++owners[parameter.unsafeGetTensorImpl()] > 1) chosen.erase(parameter.unsafeGetTensorImpl());
    }
  }
  return chosen;
}

bool has_batch_norm(const torch::nn::Module& model) {
  return std::ranges::any_of(modules_of(model),
                             [](const torch::nn::Module* module) { return is_stock_batch_norm(*module); });
}

Replica::Replica(Group& group, std::shared_ptr<torch::nn::Module> model, const ReplicaOptions& options,
                 const BucketStorage& storage)
    : group_(group), model_(std::move(model)), options_(options), storage_(storage) {
  const torch::NoGradGuard no_grad;
  model_->to(group.device());
  require_agreement(communicator().channel(), describe_model(*model_), "the model");
  if (options.sync_batch_norm && group.size() > 1) synchronize_batch_norm(*model_, &group);
  plan_buckets();
  flatten_buffers();
  broadcast_from_rank_zero();
}

Replica::~Replica() {
  if (options_.sync_batch_norm) synchronize_batch_norm(*model_, nullptr);
  for (const Slot& slot : slots_) {
    if (ParameterShare* share = ParameterShare::of(slot.parameter)) {
      share->gradient.reset();
    } else if (!storage_.can_keep_parameters() || buckets_[slot.bucket].working.defined()) {
      slot.parameter.set_data(slot.weights.to(slot.own_dtype, false, /*copy=*/true));
    }
  }
}

Tensor BucketStorage::allocate(std::int64_t length, torch::Dtype dtype) const {
  return torch::zeros({length}, torch::device(comm_.device()).dtype(dtype));
}

void BucketStorage::broadcast_weights(const Bucket& bucket) const {
  comm_.broadcast(bucket.weights);
  if (bucket.working.defined()) bucket.working.copy_(bucket.weights);
}

void Replica::plan_buckets() {
  // The first is small, so that sending starts early in the backward pass.
  constexpr std::int64_t kFirstBucketBytes = 1 << 20U;
  const auto halves = options_.half_weights ? half_precision_parameters(*model_) : std::set<const void*>{};
  for (const auto& [names, parameter] : trained_parameters(*model_))
    slots_.push_back({.name = names[0], .parameter = parameter, .own_dtype = own_dtype_of(parameter), .names = names});
  for (const Tensor& parameter : model_->parameters()) {
    if (parameter.defined() && !parameter.requires_grad() &&
        std::ranges::none_of(frozen_, [&](const Tensor& other) { return other.is_same(parameter); }))
      frozen_.push_back(parameter);
  }

  // Gradients arrive roughly in the reverse order of registration, so the buckets are closed in that order.
  std::map<torch::Dtype, std::pair<Bucket, std::int64_t>> open;
  const auto close = [&](torch::Dtype dtype) {
    auto [bucket, length] = std::move(open.extract(dtype).mapped());
    fill(buckets_.emplace_back(std::move(bucket)),
         round_up(std::max<std::int64_t>(length, 1), kAlignment * group_.size()), dtype);
  };
  for (std::size_t index = slots_.size(); index-- > 0;) {
    Slot& slot = slots_[index];
    const torch::Dtype dtype =
        halves.contains(slot.parameter.unsafeGetTensorImpl()) ? *options_.half_weights : slot.own_dtype;
    auto& [bucket, length] = open[dtype];
    bucket.slots.push_back(index);
    slot.offset = length;
    length += round_up(values_kept_of(slot.parameter), kAlignment);
    const std::int64_t limit =
        buckets_.empty() ? std::min(kFirstBucketBytes, options_.bucket_bytes) : options_.bucket_bytes;
    if (length * slot.parameter.element_size() >= limit && options_.split_into_buckets) close(dtype);
  }
  while (!open.empty()) close(open.begin()->first);
}

void Replica::fill(Bucket& bucket, std::int64_t length, torch::Dtype working) {
  const torch::Dtype master = options_.masters && c10::elementSize(working) == 2 ? torch::kFloat32 : working;
  bucket.weights = storage_.allocate(length, master);
  if (master != working && options_.shards == nullptr) bucket.working = storage_.allocate(length, working);
  bucket.gradients = storage_.allocate_gradients(length, master, working);
  for (const std::size_t index : bucket.slots) {
    Slot& slot = slots_[index];
    slot.bucket = buckets_.size() - 1;
    if (ParameterShare* share = ParameterShare::of(slot.parameter); share != nullptr && options_.shards != nullptr) {
      slot.weights = bucket.weights.narrow(0, slot.offset, share->length());
      share->gradient = slot.gradient = slot.view_in(bucket.gradients);
      share->move_to(slot.weights);
      continue;
    }
    // Rank 0's bytes are copied as they lie, so all ranks need the same layout; the fused optimizers do too.
    const Tensor dense = slot.parameter.is_non_overlapping_and_dense() ? slot.parameter : slot.parameter.contiguous();
    slot.weights = bucket.weights.as_strided(dense.sizes(), dense.strides(), slot.offset);
    slot.gradient = slot.view_in(bucket.gradients);
    if (group_.rank() == 0) slot.weights.copy_(dense);
    slot.parameter.set_data(bucket.working.defined() ? slot.view_in(bucket.working) : slot.weights);
  }
}

void Replica::flatten_buffers() {
  std::set<const void*> seen;
  std::int64_t bytes = 0;
  for (const Tensor& buffer : model_->buffers()) {
    if (!buffer.defined() || !seen.insert(buffer.unsafeGetTensorImpl()).second) continue;
    buffers_.push_back(buffer);
    bytes += round_up(buffer.numel() * buffer.element_size(), 2 * kAlignment);
  }
  flat_buffers_ = torch::zeros({bytes}, torch::device(group_.device()).dtype(torch::kUInt8));
  bytes = 0;
  for (const Tensor& buffer : buffers_) {
    const Tensor view = flat_buffers_.narrow(0, bytes, buffer.numel() * buffer.element_size())
                            .view(buffer.scalar_type())
                            .view(buffer.sizes());
    bytes += round_up(buffer.numel() * buffer.element_size(), 2 * kAlignment);
    buffer.set_data(view.copy_(buffer));
  }
}

void Replica::broadcast_buffers() {
  if (flat_buffers_.numel() == 0 || group_.size() == 1) return;
  communicator().broadcast(flat_buffers_);
}

void Replica::broadcast_from_rank_zero() {
  const torch::NoGradGuard no_grad;
  if (options_.shards == nullptr) {
    for (const Bucket& bucket : buckets_) storage_.broadcast_weights(bucket);
    for (const Tensor& parameter : frozen_) {
      if (options_.broadcast_frozen) group_.broadcast(parameter);
    }
  }
  broadcast_buffers();
  group_.barrier();
}

}  // namespace gputrain::train
