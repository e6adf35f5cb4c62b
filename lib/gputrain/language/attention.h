#pragma once

#include "gputrain/language/tiled_attention.h"
#include "gputrain/language/token_batch.h"

namespace gputrain::language {

/// Causal attention within each example of a batch, for all layers that have the same window.
class Attention {
 public:
  /// `window` is as in DecoderConfig. `flash` is the answer of `has_flash_attention`.
  Attention(const TokenBatch& batch, std::int64_t window, torch::Dtype dtype, bool flash);

  /// Each is tokens x heads x head size, and the keys and values may have fewer heads. Gives tokens x values.
  torch::Tensor operator()(const torch::Tensor& queries, const torch::Tensor& keys, const torch::Tensor& values) const;

 private:
  /// What one call of the portable operator takes: `count` sequences of one length. With a mask, a sequence may hold
  /// several examples.
  struct Span {
    std::int64_t count;
    std::int64_t length;
    torch::Tensor mask;
  };

  torch::Tensor offsets_;
  std::int64_t longest_;
  std::int64_t window_;
  /// On the CPU.
  std::optional<TiledAttention> tiles_;
  /// On a GPU without flash attention.
  std::vector<Span> spans_;
};

/// Whether one launch can take examples of any lengths. `capability` is 80 for 8.0.
bool has_flash_attention(torch::Device device, int capability, torch::Dtype dtype, std::int64_t head_size);

}  // namespace gputrain::language
