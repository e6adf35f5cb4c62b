#pragma once

#include <torch/types.h>
#include <vector>

// Linear layers together with the cheap step before them. The backward pass repeats that step, so its result, which
// would be a third of all activations, is not kept. Inputs are tokens x values, and weights are cast to their type.
namespace gputrain::language {

/// x W' + bias + scale (x A') B'. All but the weight may be undefined.
struct Projection {
  torch::Tensor weight;
  torch::Tensor bias;
  torch::Tensor lora_a;
  torch::Tensor lora_b;
};

torch::Tensor project(const torch::Tensor& input, const Projection& layer, double lora_scale);

/// Each layer's projection of the input's RMS norm.
std::vector<torch::Tensor> project_normalized(const torch::Tensor& input, const torch::Tensor& norm_weight, double eps,
                                              const std::vector<Projection>& layers, double lora_scale);

/// The projection of silu(gate) * up.
torch::Tensor project_gated(const torch::Tensor& gate, const torch::Tensor& up, const Projection& layer,
                            double lora_scale);

}  // namespace gputrain::language
