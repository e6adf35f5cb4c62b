#pragma once

#include <torch/csrc/autograd/function_hook.h>
#include <torch/types.h>

namespace gputrain::kernels {

/// Autograd calls it once a parameter has its gradient. Through it, the parameter also tells our kernels where that
/// gradient is wanted, which saves a copy.
class GradientHook : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit GradientHook(std::function<void()> call) : call_(std::move(call)) {}
  /// Null if the parameter has none.
  static GradientHook* of(const torch::Tensor& parameter) {
    return dynamic_cast<GradientHook*>(torch::autograd::impl::post_acc_grad_hooks(parameter).get());
  }

  void operator()(const torch::autograd::Variable& /*parameter*/) override {
    view.reset();
    ++calls;
    call_();
  }

  /// If defined, it has the parameter's type, shape and strides, and may be overwritten.
  torch::Tensor view;
  std::int64_t calls = 0;

 private:
  std::function<void()> call_;
};

/// Memory for a gradient of `weight`. Its view is given once, since a weight that is used twice has two gradients.
inline torch::Tensor allocate_gradient(const torch::Tensor& weight) {
  GradientHook* hook = GradientHook::of(weight);
  // An alias, because autograd copies a gradient that anyone else holds.
  return hook != nullptr && hook->view.defined() ? std::exchange(hook->view, {}).variable_data()
                                                 : at::empty_like(weight);
}

}  // namespace gputrain::kernels
