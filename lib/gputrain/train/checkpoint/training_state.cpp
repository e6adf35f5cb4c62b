#include "gputrain/train/checkpoint/training_state.h"

#include <fmt/ranges.h>

#include "gputrain/device/streams.h"

namespace gputrain::train {

namespace {

using torch::Tensor;

const Tensor& saved_as(const models::Tensors& saved, const std::string& name, const Tensor& like) {
  const auto found = saved.find(name);
  if (found != saved.end() && found->second.sizes() == like.sizes()) return found->second;
  throw InputError(fmt::format("the checkpoint has no {} of shape [{}]", name, fmt::join(like.sizes().vec(), ", ")),
                   "it is another model's: use another --run-dir, and --weights to start from it");
}

// For large sizes this bypasses the cache, which copy_ does not.
void copy_bytes(const Tensor& copy, const Tensor& source) {
  std::memcpy(copy.data_ptr(), source.const_data_ptr(), source.nbytes());
}

}  // namespace

Tensor TrainingState::buffer_for(const std::string& key, const Tensor& source) {
  Tensor& copy = copies_[key];
  if (!copy.defined() || copy.sizes() != source.sizes())
    copy = torch::empty(source.sizes(), torch::dtype(source.scalar_type()).pinned_memory(!source.is_cpu()));
  return copy;
}

Tensor TrainingState::copy_of(const std::string& key, const Tensor& source) {
  Tensor copy = buffer_for(key, source);
  if (!source.is_cpu() || !source.is_contiguous() || at::get_num_threads() > 1)
    return copy.copy_(source, /*non_blocking=*/true);
  copy_bytes(copy, source);
  return copy;
}

std::packaged_task<void()> TrainingState::copy_on_writer_thread(Copies copies) {
  const bool lends = !copies.empty();
  std::packaged_task<void()> setup([copies = std::move(copies)] {
    for (const auto& [copy, source] : copies) copy_bytes(copy, source);
  });
  if (lends) optimizer_.begin_snapshot([done = setup.get_future().share()] { done.wait(); });
  return setup;
}

std::packaged_task<void()> TrainingState::copy_on_side_stream(const Copies& copies) {
  const torch::Device gpu = setup_.group.device();
  const c10::Stream download = device::side_stream(gpu, device::SideStream::download);
  // That also puts it behind the copies that could not wait, so one event stands for all.
  device::wait_stream(download, device::current_stream(gpu));
  const c10::StreamGuard guard(download);
  for (const auto& [copy, source] : copies) {
    copy.copy_(source, /*non_blocking=*/true);
    device::record_stream(source, download);
  }
  copied_ = std::make_shared<c10::Event>(device::record_event(download));
  optimizer_.begin_snapshot([gpu, copied = copied_] { copied->block(device::current_stream(gpu)); });
  return std::packaged_task<void()>([gpu, copied = copied_] {
    const c10::DeviceGuard on_gpu(gpu);
    copied->synchronize();
  });
}

Snapshot TrainingState::capture(std::int64_t step, Position position, double lr) {
  const torch::NoGradGuard no_grad;
  const bool leads = setup_.group.rank() == 0;
  const auto& slots = replica_.slots();
  Snapshot snapshot;
  std::map<const void*, Tensor> trained;
  // What only the update changes is copied during the next forward and backward pass.
  Copies later;
  const bool on_cpu = setup_.group.device().is_cpu();
  const auto flat_copy = [&](const std::string& key, const Tensor& source, bool can_wait) {
    return can_wait ? later.emplace_back(buffer_for(key, source), source).first : copy_of(key, source);
  };
  for (std::size_t index = 0; index < replica_.buckets().size(); ++index) {
    const Bucket& bucket = replica_.buckets()[index];
    for (std::size_t moment = 0; moment < optimizer_.moment_names().size(); ++moment) {
      const Tensor whole = strategy_.whole_moment(optimizer_.moment(moment, index), bucket);
      if (!leads) continue;
      const Tensor flat = flat_copy(fmt::format("moment {} {}", moment, index), whole, strategy_.has_whole_moments());
      for (const std::size_t slot : bucket.slots)
        snapshot.optimizer[slots[slot].name + "." + optimizer_.moment_names()[moment]] = slots[slot].view_in(flat);
    }
    if (!leads) continue;
    // The user's code may change the weights that it can see, unless it has promised not to.
    const bool are_left_alone = bucket.working.defined() || (!on_cpu && setup_.options.half_weights);
    const Tensor flat = flat_copy(fmt::format("weights {}", index), bucket.weights, are_left_alone);
    for (const std::size_t slot : bucket.slots)
      trained[slots[slot].parameter.unsafeGetTensorImpl()] = slots[slot].view_in(flat);
  }
  if (!leads) return snapshot;

  snapshot.metadata = setup_.weights_metadata;
  for (const auto& [name, tensor] : models::state_of(*setup_.model)) {
    const auto found = trained.find(tensor.unsafeGetTensorImpl());
    snapshot.model[name] = found != trained.end() ? found->second : copy_of("model " + name, tensor);
    if (found != trained.end()) snapshot.parameters.push_back(name);
  }
  const Tensor steps = copy_of("steps", optimizer_.steps());
  for (std::size_t slot = 0; slot < slots.size(); ++slot)
    snapshot.optimizer[slots[slot].name + ".step"] = steps[static_cast<std::int64_t>(slot)];
  const auto whole_number = [](std::int64_t value) { return torch::scalar_tensor(value, torch::kInt64); };
  snapshot.state = {{"step", whole_number(step)},
                    {"epoch", whole_number(position.epoch)},
                    {"offset", whole_number(position.offset)},
                    {"seed", whole_number(static_cast<std::int64_t>(setup_.options.seed))},
                    {"lr", torch::scalar_tensor(lr, torch::kFloat64)},
                    {"loss_scale", copy_of("loss scale", optimizer_.loss_scale())},
                    {"good_steps", copy_of("good steps", optimizer_.good_steps())}};
  for (const auto& [name, tensor] : setup_.tensors) snapshot.state["user." + name] = copy_of("user " + name, tensor);
  for (const auto& [name, custom] : setup_.custom) {
    std::string bytes = custom.save();
    snapshot.state["user." + name] = torch::from_blob(bytes.data(), {std::ssize(bytes)}, torch::kUInt8).clone();
  }
  snapshot.complete = on_cpu ? copy_on_writer_thread(std::move(later)) : copy_on_side_stream(later);
  return snapshot;
}

void TrainingState::restore_model(const models::Tensors& saved) {
  std::map<const void*, Tensor> masters;
  for (const Slot& slot : replica_.slots()) masters[slot.parameter.unsafeGetTensorImpl()] = slot.weights;
  for (const auto& [name, tensor] : setup_.group.rank() == 0 ? models::state_of(*setup_.model) : models::Tensors{}) {
    masters.try_emplace(tensor.unsafeGetTensorImpl(), tensor).first->second.copy_(saved_as(saved, name, tensor));
  }
  replica_.broadcast_from_rank_zero();
}

// A parameter that was frozen when it was saved has no state, and starts from none.
void TrainingState::restore_optimizer(const models::Tensors& saved) {
  const auto& slots = replica_.slots();
  const auto load = [&](const std::string& name, const Tensor& into) {
    if (saved.contains(name)) into.copy_(saved_as(saved, name, into));
  };
  for (std::size_t moment = 0; moment < optimizer_.moment_names().size(); ++moment) {
    for (std::size_t bucket = 0; bucket < replica_.buckets().size(); ++bucket) {
      strategy_.load_moment(optimizer_.moment(moment, bucket), replica_.buckets()[bucket], [&](const Tensor& flat) {
        for (const std::size_t slot : replica_.buckets()[bucket].slots)
          load(slots[slot].name + "." + optimizer_.moment_names()[moment], slots[slot].view_in(flat));
      });
    }
  }
  for (std::size_t slot = 0; slot < slots.size(); ++slot)
    load(slots[slot].name + ".step", optimizer_.steps()[static_cast<std::int64_t>(slot)]);
  setup_.group.broadcast(optimizer_.steps());
}

void TrainingState::restore_registered(const models::Tensors& saved) {
  Group& group = setup_.group;
  models::Tensors tensors = {{"loss_scale", optimizer_.loss_scale()}, {"good_steps", optimizer_.good_steps()}};
  for (const auto& [name, tensor] : setup_.tensors) tensors["user." + name] = tensor;
  for (const auto& [name, tensor] : tensors) {
    if (group.rank() == 0) tensor.copy_(saved_as(saved, name, tensor));
    group.broadcast(tensor);
  }
  for (const auto& [name, custom] : setup_.custom) {
    const std::string key = "user." + name;
    const std::int64_t length =
        group.communicator().channel().from_rank_zero([&] { return saved.contains(key) ? saved.at(key).numel() : 0; });
    std::string bytes(length, '\0');
    const Tensor view = torch::from_blob(bytes.data(), {length}, torch::kUInt8);
    if (group.rank() == 0) view.copy_(saved_as(saved, key, view));
    group.broadcast(view);
    custom.load(bytes);
  }
}

void TrainingState::restore(const Path& checkpoint, bool with_optimizer) {
  const torch::NoGradGuard no_grad;
  const auto read = [&](const char* name) {
    return setup_.group.rank() == 0 ? models::read_tensors(checkpoint / name).tensors : models::Tensors{};
  };
  restore_model(read("model.safetensors"));
  if (with_optimizer) restore_optimizer(read("optimizer.safetensors"));
  restore_registered(read("state.safetensors"));
  setup_.group.barrier();
}

std::int64_t TrainingState::bytes() const {
  std::size_t total = 0;
  for (const Bucket& bucket : replica_.buckets())
    total += bucket.weights.nbytes() * (1 + optimizer_.moment_names().size());
  for (const Tensor& tensor : replica_.frozen()) total += tensor.nbytes();
  return static_cast<std::int64_t>(total);
}

}  // namespace gputrain::train
