#pragma once

#include <memory>
#include <mutex>

#include "gputrain/train/setup.h"
#include "gputrain/train/shards/share_exchange.h"

namespace gputrain::train {

/// Runs a model whose parameters are sharded: it gives a block its parameters for the forward pass, and again for the
/// backward pass, and frees those of the block before.
class ShardedParameters : public std::enable_shared_from_this<ShardedParameters> {
 public:
  /// Shards the model's parameters, and moves its buffers to the device.
  explicit ShardedParameters(const Setup& setup);
  ShardedParameters(const ShardedParameters&) = delete;
  ShardedParameters& operator=(const ShardedParameters&) = delete;
  ~ShardedParameters() { abandon(); }

  /// Before a fit or an evaluation. All ranks call it.
  void prepare();

  enum class Pass { training, evaluation };
  /// Before each forward pass. A rank may make any number between two calls of `finish`.
  void begin(Pass pass);
  /// Finds the work that a block has done for `loss` apart from its result, such as a router's penalty.
  void before_backward(const torch::Tensor& loss);
  /// Serves the other ranks until they have finished too, and completes the sums of the gradients. All ranks call it.
  void finish();
  /// Whether any rank had a gradient for the parameter, up to the last `finish`.
  bool was_used(const torch::Tensor& parameter) const { return used_.at(ParameterShare::of(parameter)->number); }
  /// Ends the passes without the other ranks, after an error.
  void abandon();

  torch::Tensor run_block(const std::vector<torch::Tensor>& parameters, const std::function<torch::Tensor()>& forward);
  void take_gradient(std::size_t number, torch::Tensor gradient);

 private:
  using Numbers = ShareExchange::Numbers;
  /// One call of `with_parameters`, and the sequence numbers of the autograd nodes that it has made.
  struct Block {
    std::shared_ptr<const Numbers> numbers;
    std::uint64_t first_node = 0;
    std::uint64_t end_node = 0;
  };
  class NodeHook;

  void adopt_parameters();
  Numbers numbers_of(const std::vector<torch::Tensor>& parameters) const;
  void enter(const Numbers& numbers);
  void leave(const Numbers& numbers);
  void free_unused();
  void end_pass();
  /// Hooks the nodes behind `root` that `blocks` have made. An inner block comes before the one around it.
  void hook_nodes(const torch::Tensor& root, std::span<const Block> blocks);

  const Setup& setup_;
  comm::Communicator& ranks_;
  std::vector<torch::Tensor> parameters_;
  std::vector<ParameterShare*> shares_;
  ShareExchange exchange_;
  /// On a GPU, autograd has a thread of its own.
  std::recursive_mutex mutex_;
  std::optional<Pass> pass_;
  /// For each parameter, how many running blocks and nodes need it.
  std::vector<int> users_;
  std::vector<Block> blocks_;
  /// What this pass has gathered, and what the last one of each kind did. That tells what comes next.
  std::vector<Numbers> gathered_;
  std::map<Pass, std::vector<Numbers>> earlier_;
  std::vector<bool> used_;
};

}  // namespace gputrain::train
