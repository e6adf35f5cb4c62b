#pragma once

#include <functional>
#include <torch/nn/module.h>

#include "gputrain/language/config.h"
#include "gputrain/language/token_batch.h"

namespace gputrain::language {

struct LoraOptions {
  /// 0 trains all weights.
  std::int64_t rank = 0;
  double scale = 1;
  /// Whether a layer such as model.layers.0.mlp.up_proj gets an adapter. Without it, all but the head do.
  std::function<bool(const std::string&)> adapts;
};

struct DecoderOptions {
  LoraOptions lora;
  /// Of the activations and of frozen weights. Trained parameters are float32.
  torch::Dtype dtype = torch::kFloat32;
  /// Without it, all parameters are frozen.
  bool is_trained = true;
  bool recompute = false;
  /// Of the GPU that it runs on, as 80 for 8.0.
  int capability = 0;
  /// For a model that only tells its parameters' names and shapes.
  bool shapes_only = false;
};

/// A language model of the Llama family. Its parameters have the names that `transformers` gives them, with LoRA's as
/// LAYER.lora_A.weight and LAYER.lora_B.weight. They have no values until `load_decoder` has run.
class Decoder : public torch::nn::Module {
 public:
  Decoder(DecoderConfig config, DecoderOptions options);

  const DecoderConfig& config() const { return config_; }

  /// The cross-entropy, summed over the trained tokens.
  torch::Tensor loss(const TokenBatch& batch);
  /// For every token, without gradients.
  torch::Tensor logits(const TokenBatch& batch);

 private:
  class Block;

  torch::Tensor run_blocks(const TokenBatch& batch);

  DecoderConfig config_;
  DecoderOptions options_;
  torch::Tensor frequencies_;
  torch::Tensor embedding_;
  std::vector<std::shared_ptr<Block>> blocks_;
  torch::Tensor norm_;
  torch::Tensor head_;
};

}  // namespace gputrain::language
