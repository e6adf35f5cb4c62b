#include "gputrain/models/with_parameters.h"

#include <torch/csrc/autograd/variable.h>
#include <torch/utils.h>

#include "gputrain/models/parameter_shard.h"
#include "gputrain/models/tensor_file.h"

namespace gputrain {

models::ParameterShard* models::ParameterShard::of(const torch::Tensor& parameter) {
  if (!parameter.defined() || torch::autograd::impl::get_autograd_meta(parameter) == nullptr) return nullptr;
  return dynamic_cast<ParameterShard*>(torch::autograd::impl::post_acc_grad_hooks(parameter).get());
}

void models::assign(const torch::Tensor& parameter, const torch::Tensor& value) {
  const torch::NoGradGuard no_grad;
  if (ParameterShard* shard = ParameterShard::of(parameter)) {
    shard->assign(value);
  } else {
    parameter.copy_(value);
  }
  forget_pages(value);
}

torch::Tensor with_parameters(const std::vector<torch::Tensor>& parameters,
                              const std::function<torch::Tensor()>& forward) {
  for (const torch::Tensor& parameter : parameters) {
    if (auto* shard = models::ParameterShard::of(parameter)) return shard->run_block(parameters, forward);
  }
  return forward();
}

}  // namespace gputrain
