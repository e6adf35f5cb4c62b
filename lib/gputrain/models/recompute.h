#pragma once

#include <functional>
#include <torch/nn/module.h>

namespace gputrain {

/// Activation checkpointing: gives `forward(input)`, keeps nothing of it but the input, and runs it again
/// in the backward pass. The second run has the first one's random numbers and autocast settings, and does
/// not update batch-norm statistics again. Derivatives of higher order are right too, and each runs it once more.
///
/// Gradients reach `input` and the parameters of `module`, and no other tensor that `forward` uses.
/// `forward` must not change its input, and what it refers to must live until the backward pass ends.
torch::Tensor recompute(torch::nn::Module& module, std::function<torch::Tensor(const torch::Tensor&)> forward,
                        const torch::Tensor& input);

}  // namespace gputrain
