#pragma once

#include <functional>
#include <torch/types.h>
#include <vector>

namespace gputrain {

/// Marks one block of a model, and gives `forward()`. It does nothing else unless the run has
/// `TrainerOptions::shard_parameters`. Then `parameters` have their values only while `forward` runs, and again while
/// the backward pass goes through the result. `forward` must not change them, nor keep a view of them.
torch::Tensor with_parameters(const std::vector<torch::Tensor>& parameters,
                              const std::function<torch::Tensor()>& forward);

}  // namespace gputrain
