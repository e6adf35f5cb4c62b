#include "gputrain/train/own_loop/unsaved_training.h"

#include <fmt/ranges.h>

#include "gputrain/core/log.h"
#include "gputrain/train/own_loop/gradient_use.h"

namespace gputrain::train {

namespace {

// Version counters would not do, since LibTorch's SGD leaves them as they are.
torch::Tensor sum_of_squares(const torch::Tensor& weight) { return weight.detach().to(torch::kFloat64).square().sum(); }

}  // namespace

UnsavedTraining::UnsavedTraining(const models::Tensors& weights, const std::set<const void*>& optimized) {
  std::set<const void*> seen = optimized;
  const auto watch = [&](const std::string& name, const torch::Tensor& weight, bool is_saved) {
    if (seen.insert(weight.unsafeGetTensorImpl()).second && weight.requires_grad())
      watched_.push_back({name, weight, sum_of_squares(weight), is_saved});
  };
  for (const auto& [name, weight] : weights) watch(name, weight, true);
  for (const Replica* replica : GradientUse::replicas()) {
    for (const Slot& slot : replica->slots()) watch(slot.name, slot.parameter, false);
  }
}

void UnsavedTraining::check() {
  // A saved weight that changes without a gradient is a copy, such as a moving average.
  const auto trained = std::ranges::find_if(watched_, [](const Watched& each) {
    return (!each.is_saved || each.weight.grad().defined()) && !each.first_sum.equal(sum_of_squares(each.weight));
  });
  if (trained == watched_.end()) return;
  if (trained->is_saved) {
    core::log_warning(fmt::format("{} is being trained, but by no optimizer that Run was given", trained->name),
                      "give Run that optimizer too, or a resume loses its state");
  } else {
    core::log_warning(
        fmt::format("a model that Run was not given is being trained, and is not saved (it has {} of shape [{}])",
                    trained->name, fmt::join(trained->weight.sizes().vec(), ", ")),
        "give Run that model and its optimizer too");
  }
  watched_.clear();
}

}  // namespace gputrain::train
