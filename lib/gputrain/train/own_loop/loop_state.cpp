#include "gputrain/train/own_loop/loop_state.h"

#include <fmt/ranges.h>

#include "gputrain/comm/communicator.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/train/ddp/agreement.h"
#include "gputrain/train/own_loop/generators.h"
#include "gputrain/train/own_loop/rank_tensors.h"

namespace gputrain::train {

namespace {

using models::Tensors;
using torch::Tensor;
using ModulePointer = std::shared_ptr<torch::nn::Module>;

// A scheduler's only state besides the optimizer's learning rates, which LibTorch shows to derived classes alone.
struct SchedulerSteps : torch::optim::LRScheduler {
  static unsigned& of(torch::optim::LRScheduler& scheduler) { return scheduler.*&SchedulerSteps::step_count_; }
};

/// For any object but a model or an optimizer.
Tensor tensor_of(const Run::Object& object) {
  const auto& value = object.value;
  if (const auto* tensor = std::get_if<Tensor*>(&value)) {
    if ((*tensor)->defined()) return **tensor;
    throw InputError(fmt::format("the tensor '{}' is undefined", object.name), "give it a value, such as zeros");
  }
  if (const auto* number = std::get_if<double*>(&value)) return torch::scalar_tensor(**number, torch::kFloat64);
  if (const auto* number = std::get_if<std::int64_t*>(&value)) return torch::scalar_tensor(**number, torch::kInt64);
  if (const auto* scheduler = std::get_if<torch::optim::LRScheduler*>(&value))
    return torch::scalar_tensor(std::int64_t{SchedulerSteps::of(**scheduler)}, torch::kInt64);
  std::string bytes = std::get<Run::Object::Bytes>(value).save();
  return torch::from_blob(bytes.data(), {std::ssize(bytes)}, torch::kUInt8).clone();
}

void set_from_tensor(const Run::Object& object, const Tensor& saved) {
  const auto& value = object.value;
  if (const auto* variable = std::get_if<Tensor*>(&value)) {
    Tensor& tensor = **variable;
    // In place, since the program may hold a view of it.
    const bool fits = tensor.defined() && tensor.sizes() == saved.sizes() && tensor.dtype() == saved.dtype();
    if (!fits) tensor = torch::empty_like(saved, tensor.defined() ? tensor.device() : saved.device());
    tensor.copy_(saved);
  }
  if (const auto* number = std::get_if<double*>(&value)) **number = saved.item<double>();
  if (const auto* number = std::get_if<std::int64_t*>(&value)) **number = saved.item<std::int64_t>();
  if (const auto* scheduler = std::get_if<torch::optim::LRScheduler*>(&value))
    SchedulerSteps::of(**scheduler) = static_cast<unsigned>(saved.item<std::int64_t>());
  if (const auto* bytes = std::get_if<Run::Object::Bytes>(&value))
    bytes->load(std::string(static_cast<const char*>(saved.const_data_ptr()), saved.nbytes()));
}

/// The text is stored in checkpoints. An optimizer's kind is its class.
std::string kind_of(const Run::Object& object) {
  if (const auto* tensor = std::get_if<Tensor*>(&object.value); tensor != nullptr && tensor_of(object).requires_grad())
    return (*tensor)->is_leaf() ? "weight" : "tensor";
  return std::array{"model", "optimizer", "scheduler", "tensor", "number", "integer", "bytes"}.at(object.value.index());
}

bool holds_weights(const Json& kind) { return kind == "model" || kind == "weight"; }

/// A run's only model keeps its own names, so that `load_weights` reads the file.
std::string prefix_of(const std::string& name, const Json& kinds) {
  return std::ranges::count_if(kinds, holds_weights) == 1 ? "" : name + ".";
}

}  // namespace

LoopState::LoopState(Group& group, std::vector<Run::Object> objects) : group_(group), objects_(std::move(objects)) {
  for (const Run::Object& object : objects_) {
    const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; };
    if (object.name.empty() || !std::ranges::all_of(object.name, is_plain))
      throw InputError("'" + object.name + "' cannot name an object of a Run", "use letters, digits, _ and -");
    if (kinds_.contains(object.name))
      throw InputError("Run was given two objects named '" + object.name + "'", "give each a name of its own");
    kinds_[object.name] = kind_of(object);
  }
  if (std::ranges::none_of(kinds_, holds_weights))
    throw InputError("Run was given no model", "give it every model and optimizer that training changes");

  Tensors trainable;
  for (const Run::Object& object : objects_) {
    const auto* model = std::get_if<ModulePointer>(&object.value);
    if (model != nullptr && *model == nullptr)
      throw InputError("the model '" + object.name + "' is null", "make it before the Run");
    if (kinds_[object.name] == "weight") trainable[object.name] = weights_[object.name] = tensor_of(object);
    if (model == nullptr) continue;
    for (const auto& item : (*model)->named_parameters()) {
      if (item->defined())
        trainable[object.name + "." + item.key()] = weights_[prefix_of(object.name, kinds_) + item.key()] = *item;
    }
  }
  for (const Run::Object& object : objects_) {
    if (const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&object.value))
      kinds_[object.name] =
          optimizers_.emplace_back(object.name, OptimizerState(object.name, **optimizer, trainable)).second.kind();
  }
  std::vector<std::string> lines = {kinds_.dump()};
  for (const auto& [key, weight] : weights_) lines.push_back(fmt::format("{} {}", key, weight.sizes().vec()));
  require_agreement(group.communicator().channel(), lines, "the objects of the Run");
}

Json LoopState::record() const { return {{"objects", kinds_}, {"ranks", group_.size()}}; }

Json LoopState::settings() const {
  std::vector<std::string> names;
  for (const auto& [name, kind] : kinds_.items()) names.push_back(name + ":" + kind.get<std::string>());
  Json settings = {{"objects", core::join(names, ",")}};
  for (const auto& [name, optimizer] : optimizers_) settings["optimizer." + name] = optimizer.settings();
  return settings;
}

std::int64_t LoopState::weight_bytes() const {
  std::size_t bytes = 0;
  for (const auto& [key, weight] : weights_) bytes += weight.nbytes();
  return static_cast<std::int64_t>(bytes);
}

void LoopState::check_unchanged() const {
  for (const auto& [name, optimizer] : optimizers_) optimizer.check_unchanged();
}

std::optional<UnsavedTraining> LoopState::watch_unsaved() const {
  std::set<const void*> optimized;
  for (const Run::Object& object : objects_) {
    if (std::holds_alternative<Run::Object::Bytes>(object.value)) return std::nullopt;
    const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&object.value);
    if (optimizer == nullptr) continue;
    for (const auto& group : (*optimizer)->param_groups()) {
      for (const Tensor& weight : group.params()) optimized.insert(weight.unsafeGetTensorImpl());
    }
  }
  return UnsavedTraining(weights_, optimized);
}

Tensors LoopState::model_tensors(const Json& kinds) const {
  Tensors tensors;
  for (const Run::Object& object : objects_) {
    const Json& kind = kinds_[object.name];
    if (kinds.value(object.name, Json()) != kind) continue;
    if (kind == "weight") tensors[object.name] = tensor_of(object);
    if (kind != "model") continue;
    for (const auto& [key, tensor] : models::state_of(*std::get<ModulePointer>(object.value)))
      tensors[prefix_of(object.name, kinds) + key] = tensor;
  }
  return tensors;
}

bool LoopState::is_value(const Run::Object& object) const {
  return !holds_weights(kinds_[object.name]) && !std::holds_alternative<torch::optim::Optimizer*>(object.value);
}

Snapshot LoopState::capture() {
  const torch::NoGradGuard no_grad;
  const Tensors model = model_tensors(kinds_);
  Tensors values = generator_states(group_.device());
  for (const Run::Object& object : objects_) {
    if (is_value(object)) values["user." + object.name] = tensor_of(object);
  }
  values = host_copies(values);
  Tensors buffers;
  for (const auto& [key, tensor] : model) {
    if (group_.size() > 1 && !weights_.contains(key)) buffers["model." + key] = tensor;
  }
  Tensors own = host_copies(buffers);
  own.insert(values.begin(), values.end());
  Snapshot snapshot;
  snapshot.state = gather_differences(group_, own);
  const std::string drifted = find_drifted(group_, weights_);
  if (group_.rank() != 0) return snapshot;

  if (!drifted.empty() && !std::exchange(has_warned_, true)) {
    core::log_warning(fmt::format("the ranks have different values of {}, and only rank 0's are saved", drifted),
                      "wrap each model in a DataParallel, call its `backward` in place of `loss.backward()`, and give "
                      "all ranks the same learning rate");
  }
  snapshot.state.merge(values);
  snapshot.model = host_copies(model);
  for (const auto& [key, weight] : weights_) snapshot.parameters.push_back(key);
  for (const auto& [name, optimizer] : optimizers_) optimizer.save(snapshot.optimizer);
  snapshot.optimizer = host_copies(snapshot.optimizer);
  snapshot.complete = std::packaged_task<void()>([] {});
  return snapshot;
}

void LoopState::restore(const runs::Checkpoint& checkpoint, const Json& record, bool with_generators) {
  const torch::NoGradGuard no_grad;
  const auto read = [&](const char* name) {
    return broadcast_tensors(group_,
                             group_.rank() == 0 ? models::read_tensors(checkpoint.path / name).tensors : Tensors(), 0);
  };
  const Json& kinds = record["objects"];
  const auto was_saved = [&](const std::string& name) { return kinds.value(name, Json()) == kinds_[name]; };
  const bool has_same_ranks = record["ranks"] == group_.size();
  const Tensors state = read("state.safetensors");
  const auto own = [&](const std::string& key, const Tensor& of_rank_zero) {
    const auto found = has_same_ranks ? state.find(key_of_rank(group_.rank(), key)) : state.end();
    return found != state.end() ? found->second : of_rank_zero;
  };

  Tensors saved = read("model.safetensors");
  for (const auto& [key, tensor] : model_tensors(kinds)) {
    const Tensor value = own("model." + key, saved[key]);
    if (!value.defined() || value.sizes() != tensor.sizes()) {
      throw InputError(fmt::format("the checkpoint has no {} of shape {}", key, tensor.sizes().vec()),
                       "it is another model's: use another --run-dir");
    }
    tensor.copy_(value);
    saved.erase(key);
  }
  if (kinds == kinds_ && !saved.empty()) {
    throw InputError(fmt::format("the checkpoint has {}, which the program does not", saved.begin()->first),
                     "it is another model's: use another --run-dir");
  }
  saved = read("optimizer.safetensors");
  for (const auto& [name, optimizer] : optimizers_) {
    if (was_saved(name)) optimizer.load(saved);
  }
  for (const Run::Object& object : objects_) {
    if (!is_value(object) || !was_saved(object.name)) continue;
    const std::string key = "user." + object.name;
    set_from_tensor(object, own(key, state.at(key)));
    const bool differed =
        std::ranges::any_of(state, [&](const auto& entry) { return entry.first.ends_with("/" + key); });
    if (with_generators && differed && !has_same_ranks && group_.rank() == 0)
      core::log_notice(fmt::format("the number of ranks has changed, so every rank gets rank 0's '{}'", object.name));
  }
  if (with_generators) restore_generators(group_, state, checkpoint.step, has_same_ranks);
}

}  // namespace gputrain::train
