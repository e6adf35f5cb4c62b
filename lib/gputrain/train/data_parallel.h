#pragma once

#include <cstdint>
#include <memory>
#include <torch/nn/module.h>

#include "gputrain/comm/group.h"

namespace gputrain {

/// A loss summed over this rank's samples or tokens, and how many of them there were. Training follows the sum
/// of all ranks' sums divided by the sum of their weights, however unevenly a batch is split.
struct Loss {
  /// For a rank that has no samples.
  Loss() = default;
  Loss(torch::Tensor total, double count)
      : sum(std::move(total)), weight(torch::scalar_tensor(count, torch::kFloat64)) {}
  /// For a count that is on the GPU, where reading it would stall.
  Loss(torch::Tensor total, torch::Tensor count) : sum(std::move(total)), weight(std::move(count)) {}

  torch::Tensor sum;
  torch::Tensor weight;
};

struct DataParallelOptions {
  /// Gradients are sent in pieces of about this size, while the backward pass goes on.
  std::int64_t bucket_bytes = std::int64_t{25} << 20U;
  /// Sends float32 gradients as bfloat16, for slow networks.
  bool compress = false;
  /// Every `gputrain::BatchNorm` takes its statistics from all ranks. Then even a rank without samples must
  /// run the model, on its empty batch.
  bool sync_batch_norm = false;
};

/// Keeps the copies of a model on all ranks the same, inside your own training loop and with any optimizer.
/// It moves the model to the group's device and gives it rank 0's weights. Freeze parameters before, and make
/// the optimizer after.
class DataParallel {
 public:
  DataParallel(Group& group, std::shared_ptr<torch::nn::Module> model, const DataParallelOptions& options = {});
  DataParallel(const DataParallel&) = delete;
  DataParallel& operator=(const DataParallel&) = delete;
  ~DataParallel();

  /// The backward pass of a micro-batch that is not the step's last. Nothing is sent.
  void accumulate(const Loss& loss);

  /// In place of `loss.backward()`. Afterwards each parameter's `grad()` is that of the global mean loss, which is
  /// returned, and buffers are rank 0's. A parameter that no rank used has no gradient. `zero_grad` is not needed.
  /// Unlike `loss.backward()` it replaces the earlier gradients, and it warns if no optimizer has used them. If the
  /// loss also depends on the model of another DataParallel, that model gets its gradients in the same way.
  torch::Tensor backward(const Loss& loss);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gputrain
