#pragma once

#include <torch/types.h>

namespace gputrain::language {

/// Over the last dimension, in the type of `input`. It keeps only the input for the backward pass.
torch::Tensor rms_norm(const torch::Tensor& input, const torch::Tensor& weight, double eps);

/// The two passes of `rms_norm` without autograd, for a function that has the norm as one of its steps.
class RmsNormPasses {
 public:
  RmsNormPasses(const torch::Tensor& input, const torch::Tensor& weight, double eps);

  const torch::Tensor& output() const { return output_; }
  /// The gradients of the input and, if it requires one, of the weight.
  std::tuple<torch::Tensor, torch::Tensor> backward(const torch::Tensor& gradient) const;

 private:
  torch::Tensor input_;
  torch::Tensor weight_;
  bool is_trained_;
  torch::Tensor inverse_rms_;
  torch::Tensor output_;
};

}  // namespace gputrain::language
