#include "gputrain/train/checkpoint/training_state.h"

#include "gputrain/device/streams.h"
#include "gputrain/train/checkpoint/saved_tensors.h"
#include "gputrain/train/frozen_parameters.h"

namespace gputrain::train {

namespace {

using torch::Tensor;

// With an average, model.safetensors has that, since it is what people want of a checkpoint. The weights that training
// goes on from are then in optimizer.safetensors, under this suffix.
constexpr const char* kUnaveraged = ".unaveraged";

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

void TrainingState::capture_bucket(std::size_t index, Snapshot& snapshot, Copies& later) {
  const Bucket& bucket = replica_.buckets()[index];
  // An empty suffix stands for the model's file.
  const auto add = [&](const std::string& suffix, const Tensor& source, bool can_wait) {
    if (setup_.group.rank() != 0) return;
    const std::string key = fmt::format("bucket {}{}", index, suffix);
    const Tensor flat = can_wait ? later.emplace_back(buffer_for(key, source), source).first : copy_of(key, source);
    for (const std::size_t place : bucket.slots) {
      const Slot& slot = replica_.slots()[place];
      if (!suffix.empty()) {
        snapshot.optimizer[slot.name + suffix] = slot.view_in(flat);
        continue;
      }
      for (const std::string& name : slot.names) snapshot.model[name] = slot.view_in(flat);
    }
  };
  const auto add_shard = [&](const std::string& suffix, const Tensor& shard) {
    add(suffix, strategy_.whole_moment(shard, bucket), strategy_.has_whole_moments());
  };
  for (std::size_t moment = 0; moment < optimizer_.moment_names().size(); ++moment)
    add_shard("." + optimizer_.moment_names()[moment], optimizer_.moment(moment, index));
  const bool has_average = stepper_.average() != nullptr && stepper_.average()->has_started();
  if (has_average) add_shard("", stepper_.average()->shards()[index]);
  // The user's code may change the weights that it can see, unless it has promised not to.
  const bool are_left_alone = bucket.working.defined() || (!bucket.weights.is_cpu() && setup_.options.half_weights);
  add(has_average ? kUnaveraged : "", bucket.weights, are_left_alone);
}

void TrainingState::offer_shares(Snapshot& snapshot) {
  snapshot.shares = std::make_shared<ShareStream>(setup_.group.communicator().channel());
  const bool has_average = stepper_.average() != nullptr && stepper_.average()->has_started();
  for (const Slot& slot : replica_.slots()) {
    const auto offer = [&](const Tensor& flat) {
      return snapshot.shares->add(slot.parameter, slot.view_in(flat), flat.scalar_type());
    };
    for (std::size_t moment = 0; moment < optimizer_.moment_names().size(); ++moment)
      snapshot.optimizer[slot.name + "." + optimizer_.moment_names()[moment]] =
          offer(optimizer_.moment(moment, slot.bucket));
    Tensor weights = offer(replica_.buckets()[slot.bucket].weights);
    if (has_average)
      snapshot.optimizer[slot.name + kUnaveraged] =
          std::exchange(weights, offer(stepper_.average()->shards()[slot.bucket]));
    for (const std::string& name : slot.names) snapshot.model[name] = weights;
  }
  for (const auto& [name, tensor] : state_to_save(setup_)) {
    const ParameterShare* share = ParameterShare::of(tensor);
    if (share != nullptr && !snapshot.model.contains(name))
      snapshot.model[name] = snapshot.shares->add(tensor, share->values(), share->own_dtype());
  }
}

Snapshot TrainingState::capture(std::int64_t step, Position position, double lr) {
  const torch::NoGradGuard no_grad;
  stepper_.show_average(false);
  const auto& slots = replica_.slots();
  Snapshot snapshot;
  // What only the update changes is copied during the next forward and backward pass.
  Copies later;
  if (setup_.shards) {
    offer_shares(snapshot);
  } else {
    for (std::size_t index = 0; index < replica_.buckets().size(); ++index) capture_bucket(index, snapshot, later);
  }
  if (setup_.group.rank() != 0) return snapshot;

  snapshot.metadata = setup_.weights_metadata;
  if (setup_.options.skip_frozen) snapshot.metadata["frozen"] = "left out";
  for (const Slot& slot : slots) std::ranges::copy(slot.names, std::back_inserter(snapshot.parameters));
  for (const auto& [name, tensor] : state_to_save(setup_)) {
    if (!snapshot.model.contains(name)) snapshot.model[name] = copy_of("model " + name, tensor);
  }
  if (const CustomOptimizer* custom = optimizer_.custom()) snapshot.optimizer.merge(custom->save());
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
  for (const auto& [name, custom] : setup_.custom) snapshot.state["user." + name] = bytes_as_tensor(custom.save());
  snapshot.complete =
      setup_.group.device().is_cpu() ? copy_on_writer_thread(std::move(later)) : copy_on_side_stream(later);
  return snapshot;
}

void TrainingState::restore_model(const models::Tensors& saved) {
  std::map<const void*, Tensor> masters;
  for (const Slot& slot : replica_.slots()) masters[slot.parameter.unsafeGetTensorImpl()] = slot.weights;
  for (const auto& [name, tensor] : state_to_save(setup_)) {
    const Tensor whole = setup_.group.rank() == 0 ? saved_as(saved, name, tensor.sizes()) : Tensor();
    if (const ParameterShare* share = ParameterShare::of(tensor)) {
      share->scatter(whole, share->values());
    } else if (whole.defined()) {
      masters.try_emplace(tensor.unsafeGetTensorImpl(), tensor).first->second.copy_(whole);
    }
  }
  replica_.broadcast_from_rank_zero();
}

void TrainingState::load_moment(const Tensor& shard, const Bucket& bucket,
                                const std::function<Tensor(const Slot&)>& source) {
  const auto fill = [&](const Tensor& flat) {
    for (const std::size_t place : bucket.slots) {
      const Slot& slot = replica_.slots()[place];
      const Tensor whole = setup_.group.rank() == 0 ? source(slot) : Tensor();
      if (const ParameterShare* share = ParameterShare::of(slot.parameter)) {
        share->scatter(whole, slot.view_in(flat));
      } else if (whole.defined()) {
        slot.view_in(flat).copy_(whole);
      }
    }
  };
  setup_.shards ? fill(shard) : strategy_.load_moment(shard, bucket, fill);
}

void TrainingState::restore_average(const models::Tensors& model) {
  WeightAverage& average = *stepper_.average();
  for (std::size_t index = 0; index < replica_.buckets().size(); ++index) {
    load_moment(average.shards()[index], replica_.buckets()[index],
                [&](const Slot& slot) { return saved_as(model, slot.name, slot.parameter.sizes()); });
  }
  average.mark_restored();
}

// A parameter that was frozen when it was saved has no state, and starts from none.
void TrainingState::restore_optimizer(const models::Tensors& saved) {
  const auto& slots = replica_.slots();
  const auto load = [&](const std::string& name, const Tensor& into) {
    if (saved.contains(name)) into.copy_(saved_as(saved, name, into.sizes()));
  };
  for (std::size_t moment = 0; moment < optimizer_.moment_names().size(); ++moment) {
    for (std::size_t bucket = 0; bucket < replica_.buckets().size(); ++bucket) {
      load_moment(optimizer_.moment(moment, bucket), replica_.buckets()[bucket], [&](const Slot& slot) {
        const std::string name = slot.name + "." + optimizer_.moment_names()[moment];
        return saved.contains(name) ? saved_as(saved, name, slot.parameter.sizes()) : Tensor();
      });
    }
  }
  for (std::size_t slot = 0; slot < slots.size(); ++slot)
    load(slots[slot].name + ".step", optimizer_.steps()[static_cast<std::int64_t>(slot)]);
  setup_.group.broadcast(optimizer_.steps());
  if (CustomOptimizer* custom = optimizer_.custom()) custom->restore(saved);
}

void TrainingState::restore_registered(const models::Tensors& saved) {
  Group& group = setup_.group;
  models::Tensors tensors = {{"loss_scale", optimizer_.loss_scale()}, {"good_steps", optimizer_.good_steps()}};
  for (const auto& [name, tensor] : setup_.tensors) tensors["user." + name] = tensor;
  for (const auto& [name, tensor] : tensors) {
    if (group.rank() == 0) tensor.copy_(saved_as(saved, name, tensor.sizes()));
    group.broadcast(tensor);
  }
  for (const auto& [name, custom] : setup_.custom) custom.load(broadcast_bytes(group, saved, "user." + name));
}

void TrainingState::restore(const Path& checkpoint, bool with_optimizer) {
  const torch::NoGradGuard no_grad;
  const auto read = [&](const char* name) {
    return setup_.group.rank() == 0 ? models::read_tensors(checkpoint / name).tensors : models::Tensors{};
  };
  const models::Tensors model = read("model.safetensors");
  const models::Tensors optimizer = read("optimizer.safetensors");
  require_no_skipped_parameter(setup_, model);
  models::Tensors unaveraged = model;
  bool has_average = false;
  for (const Slot& slot : replica_.slots()) {
    if (!optimizer.contains(slot.name + kUnaveraged)) continue;
    for (const std::string& name : slot.names) unaveraged[name] = optimizer.at(slot.name + kUnaveraged);
    has_average = true;
  }
  restore_model(unaveraged);
  if (stepper_.average() != nullptr &&
      setup_.group.communicator().channel().from_rank_zero([&] { return has_average; }).get<bool>())
    restore_average(model);
  if (with_optimizer) restore_optimizer(optimizer);
  restore_registered(read("state.safetensors"));
  setup_.group.barrier();
}

std::int64_t TrainingState::bytes() const {
  std::size_t total = 0;
  // What a custom optimizer keeps is not known before its first step, so it counts like Adam.
  const std::size_t moments = optimizer_.custom() != nullptr ? 2 : optimizer_.moment_names().size();
  for (const Bucket& bucket : replica_.buckets())
    total += bucket.weights.nbytes() * (1 + moments + (stepper_.average() != nullptr ? 1 : 0));
  if (setup_.shards) total *= setup_.group.size();
  for (const Tensor& tensor : replica_.frozen()) total += setup_.options.skip_frozen ? 0 : tensor.nbytes();
  return static_cast<std::int64_t>(total);
}

}  // namespace gputrain::train
