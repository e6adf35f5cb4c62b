#include "gputrain/train/own_loop/gradient_use.h"

namespace gputrain::train {

std::vector<const Replica*>& GradientUse::replicas() {
  static std::vector<const Replica*> all;
  return all;
}

std::int64_t GradientUse::weights_version() const {
  std::int64_t sum = 0;
  for (const Slot& slot : replica_.slots()) sum += slot.parameter._version();
  return sum;
}

torch::Tensor GradientUse::weight_norms() const {
  std::vector<torch::Tensor> norms;
  for (const Bucket& bucket : replica_.buckets()) norms.push_back(bucket.weights.to(torch::kFloat64).norm());
  return torch::stack(norms);
}

void GradientUse::watch(bool thorough) {
  const bool is_first = gradients_.empty();
  shows_updates_ |= !is_first && weights_version() != version_;
  norms_ = is_first || (thorough && (hides_updates_ || !shows_updates_)) ? weight_norms() : torch::Tensor();
  version_ = weights_version();
  gradients_.clear();
  for (const Slot& slot : replica_.slots()) gradients_.push_back(slot.parameter.grad());
}

bool GradientUse::is_unused() {
  if (weights_version() != version_) return false;
  bool is_untouched = false;
  for (std::size_t i = 0; i < gradients_.size(); ++i) {
    const torch::Tensor& gradient = gradients_[i];
    is_untouched |=
        gradient.defined() && gradient.is_same(replica_.slots()[i].parameter.grad()) && gradient._version() == 0;
  }
  if (!is_untouched) return false;
  if (!norms_.defined()) return shows_updates_ && !hides_updates_;
  const bool has_changed = !torch::equal(norms_, weight_norms());
  hides_updates_ |= has_changed;
  return !has_changed;
}

}  // namespace gputrain::train
