#pragma once

#include <torch/types.h>

#include "gputrain/language/config.h"

namespace gputrain::language {

/// The angle for each position, of each pair of a head's values. In float32, on the CPU.
torch::Tensor rotary_frequencies(const RotaryConfig& config, std::int64_t head_size);

/// The rotary position embedding of one forward pass.
class Rotation {
 public:
  Rotation(const torch::Tensor& frequencies, double attention_factor, const torch::Tensor& positions,
           torch::Dtype dtype);

  /// `heads` is tokens x heads x head size.
  torch::Tensor operator()(const torch::Tensor& heads) const;

 private:
  torch::Tensor cos_;
  torch::Tensor sin_;
};

}  // namespace gputrain::language
