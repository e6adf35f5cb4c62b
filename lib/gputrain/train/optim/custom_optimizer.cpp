#include "gputrain/train/optim/custom_optimizer.h"

#include <sstream>
#include <torch/optim/lbfgs.h>
#include <torch/serialize/archive.h>

#include "gputrain/core/log.h"
#include "gputrain/train/checkpoint/saved_tensors.h"

namespace gputrain::train {

namespace {

constexpr const char* kArchiveKey = "custom-1.archive";
constexpr const char* kLayoutKey = "custom-1.layout";

std::string archive_of(const torch::optim::Optimizer& optimizer) {
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::ostringstream bytes;
  archive.save_to(bytes);
  return std::move(bytes).str();
}

torch::serialize::InputArchive open_archive(const std::string& bytes, torch::Device device) {
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size(), device);
  return archive;
}

}  // namespace

CustomOptimizer::CustomOptimizer(const Setup& setup, const Replica& replica) : setup_(setup), replica_(replica) {
  for (const Slot& slot : replica.slots())
    names_[weights_.insert(slot.name, slot.weights.variable_data().requires_grad_()).unsafeGetTensorImpl()] = slot.name;
  optimizer_ = setup.make_optimizer(weights_);
  if (!optimizer_) throw InputError("the function given to set_optimizer returned null", "return an optimizer");
  if (dynamic_cast<torch::optim::LBFGS*>(optimizer_.get()) != nullptr) {
    throw InputError("LBFGS computes the loss several times in a step, which the Trainer cannot do",
                     "use it in your own loop, with DataParallel");
  }
  check_weights();
  find_lr_scales();
  // The base class's `save` writes nothing, and says nothing.
  if (open_archive(archive_of(*optimizer_), setup.group.device()).keys().empty()) {
    throw InputError(
        "the optimizer '" + setup.optimizer_name + "' saves nothing, so a resumed run would lose its state",
        "override `save` and `load`; if it has no state, let `save` write any one value");
  }
}

void CustomOptimizer::check_weights() const {
  auto missing = names_;
  for (const auto& group : optimizer_->param_groups()) {
    for (const torch::Tensor& weight : group.params()) {
      if (missing.erase(weight.unsafeGetTensorImpl()) > 0) continue;
      throw InputError("the optimizer '" + setup_.optimizer_name + "' has a tensor twice, or one that it was not given",
                       "make it from the weights that set_optimizer passes to your function, not from the model");
    }
  }
  for (const auto& weight : weights_) {
    if (!missing.contains(weight->unsafeGetTensorImpl())) continue;
    throw InputError(fmt::format("the optimizer '{}' leaves out {}", setup_.optimizer_name, weight.key()),
                     "add it to one of the optimizer's groups, or freeze it");
  }
}

// If no group had the run's learning rate, then one of the two rates would be ignored.
void CustomOptimizer::find_lr_scales() {
  const double lr = setup_.options.lr;
  for (const auto& group : optimizer_->param_groups())
    lr_scales_.push_back(group.options().get_lr() == lr ? 1 : group.options().get_lr() / lr);
  if (std::ranges::count(lr_scales_, 1) > 0 && std::ranges::count(lr_scales_, HUGE_VAL) == 0) return;
  throw InputError(fmt::format("the optimizer '{}' has the learning rate {}, but TrainerOptions::lr is {}",
                               setup_.optimizer_name, optimizer_->param_groups()[0].options().get_lr(), lr),
                   "make it with TrainerOptions::lr, which the schedule starts from; its other groups may have other "
                   "rates, and keep their ratio to that one");
}

std::string CustomOptimizer::layout() const {
  std::string text;
  for (const auto& group : optimizer_->param_groups()) {
    for (const torch::Tensor& weight : group.params()) text += names_.at(weight.unsafeGetTensorImpl()) + " ";
    text += "\n";
  }
  return text;
}

void CustomOptimizer::step(double lr, const std::vector<bool>& used) {
  for (std::size_t group = 0; group < lr_scales_.size(); ++group)
    optimizer_->param_groups().at(group).options().set_lr(lr * lr_scales_[group]);
  for (std::size_t slot = 0; slot < used.size(); ++slot)
    weights_[slot]->mutable_grad() = used[slot] ? replica_.slots()[slot].gradient.variable_data() : torch::Tensor();
  optimizer_->step(nullptr);
  for (std::size_t slot = 0; slot < used.size(); ++slot) {
    if (weights_[slot]->is_alias_of(replica_.slots()[slot].weights)) continue;
    throw InputError(
        fmt::format("the optimizer '{}' replaced the memory of {}", setup_.optimizer_name, weights_[slot].key()),
        "change weights in place, with copy_ in place of set_data");
  }
}

models::Tensors CustomOptimizer::save() const {
  return {{kArchiveKey, bytes_as_tensor(archive_of(*optimizer_))}, {kLayoutKey, bytes_as_tensor(layout())}};
}

void CustomOptimizer::restore(const models::Tensors& saved) {
  if (broadcast_bytes(setup_.group, saved, kLayoutKey) != layout()) {
    if (setup_.group.rank() == 0)
      core::log_warning(
          "the optimizer has other parameters or groups than in the checkpoint, so its state starts anew");
    return;
  }
  // LibTorch's `load` also brings back the earlier options, which would undo a change that the user has made.
  std::vector<torch::optim::OptimizerParamGroup> groups = optimizer_->param_groups();
  auto archive = open_archive(broadcast_bytes(setup_.group, saved, kArchiveKey), setup_.group.device());
  optimizer_->load(archive);
  for (std::size_t group = 0; group < groups.size(); ++group)
    optimizer_->param_groups().at(group).set_options(groups[group].options().clone());
}

}  // namespace gputrain::train
