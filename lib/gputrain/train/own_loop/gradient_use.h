#pragma once

#include <vector>

#include "gputrain/train/ddp/replica.h"

namespace gputrain::train {

/// Tells whether a program has done anything with the gradients that a DataParallel left in its model. The program's
/// optimizer is not known, so this goes by the version counters that LibTorch keeps for each tensor. An update through
/// `data()`, which is how LibTorch's SGD works, leaves them as they are, and shows only in the weights themselves.
class GradientUse {
 public:
  explicit GradientUse(const Replica& replica) : replica_(replica) { replicas().push_back(&replica); }
  GradientUse(const GradientUse&) = delete;
  GradientUse& operator=(const GradientUse&) = delete;
  ~GradientUse() { std::erase(replicas(), &replica_); }

  /// The models of all DataParallel objects that live.
  static std::vector<const Replica*>& replicas();

  /// Call it when the parameters have been given their gradients. Unless it is `thorough`, a program whose
  /// updates do not show in the counters is checked only in its first step, which spares the GPU a wait in the others.
  void watch(bool thorough);
  /// True if since then no weight has changed, and some gradient has been neither changed nor cleared.
  bool is_unused();

 private:
  std::int64_t weights_version() const;
  torch::Tensor weight_norms() const;

  const Replica& replica_;
  std::vector<torch::Tensor> gradients_;
  std::int64_t version_ = 0;
  /// Of the weights at the last `watch`, if the counters cannot be relied on.
  torch::Tensor norms_;
  bool shows_updates_ = false;
  bool hides_updates_ = false;
};

}  // namespace gputrain::train
