#pragma once

#include <functional>
#include <torch/nn/modules/batchnorm.h>

namespace gputrain {

/// `torch::nn::BatchNorm2d`, with the same parameters and buffers, that can take its statistics from all
/// ranks and can absorb the addition and ReLU that follow it. With weight and bias both frozen it uses its
/// running statistics and leaves them as they are, in training too.
class BatchNormImpl : public torch::nn::BatchNorm2dImpl {
 public:
  explicit BatchNormImpl(const torch::nn::BatchNormOptions& settings) : torch::nn::BatchNorm2dImpl(settings) {}

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): LibTorch finds `forward` by its name.
  torch::Tensor forward(const torch::Tensor& input);
  /// `relu(forward(input) + residual)`, in less time and memory. The residual is optional.
  torch::Tensor forward_relu(const torch::Tensor& input, const torch::Tensor& residual = {});

  /// From now on, training statistics are those of all ranks' samples. The function sums a float64 tensor
  /// on the input's device over the ranks, in place. It is called once in each forward pass and once in
  /// each backward pass, also by a rank that has no samples. A second derivative calls it more often.
  void synchronize(std::function<void(torch::Tensor&)> sum_over_ranks) { sum_over_ranks_ = std::move(sum_over_ranks); }

  std::shared_ptr<Module> clone(const std::optional<torch::Device>& device = std::nullopt) const override;

 private:
  torch::Tensor normalize(const torch::Tensor& input, const torch::Tensor& residual, bool relu);

  std::function<void(torch::Tensor&)> sum_over_ranks_;
};

TORCH_MODULE(BatchNorm);

}  // namespace gputrain
