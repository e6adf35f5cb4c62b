#include "gputrain/language/rms_norm.h"

#include <torch/csrc/autograd/custom_function.h>

#include "gputrain/language/first_order.h"

namespace gputrain::language {

namespace {

using torch::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Normalize : torch::autograd::Function<Normalize> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight, double eps) {
    context->save_for_backward({input, weight});
    context->saved_data["eps"] = eps;
    return RmsNormPasses(input, weight, eps).output();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    require_first_order();
    const variable_list saved = context->get_saved_variables();
    const RmsNormPasses norm(saved[0], saved[1], context->saved_data["eps"].toDouble());
    const auto [to_input, to_weight] = norm.backward(gradients[0]);
    return {to_input, to_weight, {}};
  }
};

}  // namespace

Tensor rms_norm(const Tensor& input, const Tensor& weight, double eps) { return Normalize::apply(input, weight, eps); }

// LibTorch has the fused pair of operators for CUDA alone.
RmsNormPasses::RmsNormPasses(const Tensor& input, const Tensor& weight, double eps)
    : input_(input), weight_(weight.to(input.scalar_type())), is_trained_(weight.requires_grad()) {
  const std::int64_t width = input.size(-1);
  if (input.is_cuda()) {
    std::tie(output_, inverse_rms_) = at::_fused_rms_norm(input, {width}, weight_, eps);
    return;
  }
  const Tensor wide = input.to(torch::kFloat32);
  inverse_rms_ = at::linalg_vector_norm(wide, 2, -1, /*keepdim=*/true).square_().div_(width).add_(eps).rsqrt_();
  output_ = (wide * inverse_rms_).to(input.scalar_type()).mul_(weight_);
}

std::tuple<Tensor, Tensor> RmsNormPasses::backward(const Tensor& gradient) const {
  const std::int64_t width = input_.size(-1);
  if (input_.is_cuda()) {
    return at::_fused_rms_norm_backward(gradient.contiguous(), input_, {width}, inverse_rms_, weight_,
                                        {true, is_trained_});
  }
  const Tensor unit = input_.to(torch::kFloat32) * inverse_rms_;
  const Tensor wide = gradient.to(torch::kFloat32);
  const Tensor to_unit = wide * weight_.to(torch::kFloat32);
  to_unit.addcmul_(unit, (to_unit * unit).mean(-1, /*keepdim=*/true), -1).mul_(inverse_rms_);
  return {to_unit.to(input_.scalar_type()), is_trained_ ? (wide * unit).reshape({-1, width}).sum(0) : Tensor()};
}

}  // namespace gputrain::language
