#pragma once

#include <functional>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/types.h>

namespace gputrain::models {

/// Marks a parameter of which this rank keeps only a share. It hangs on the parameter as a hook, since a tensor has no
/// other place for data of ours.
class ParameterShard : public torch::autograd::PostAccumulateGradHook {
 public:
  /// Null if the parameter is whole.
  static ParameterShard* of(const torch::Tensor& parameter);

  void operator()(const torch::autograd::Variable& /*parameter*/) override {}

  /// The type that the model gave the parameter. A block may compute with another.
  virtual torch::Dtype own_dtype() const = 0;
  /// Keeps this rank's share of `value`.
  virtual void assign(const torch::Tensor& value) = 0;
  /// `with_parameters`, for a block that has this parameter.
  virtual torch::Tensor run_block(const std::vector<torch::Tensor>& parameters,
                                  const std::function<torch::Tensor()>& forward) = 0;
};

/// Copies `value` into a parameter or buffer, which may be sharded. Every rank must then make the same calls, and reads
/// only its share of a contiguous `value`.
void assign(const torch::Tensor& parameter, const torch::Tensor& value);

}  // namespace gputrain::models
