#pragma once

#include <torch/types.h>
#include <vector>

namespace gputrain::language {

/// `Attention` on the CPU. LibTorch's operator skips nothing within 512 keys, so a causal call would spend half of its
/// time on masked pairs. Here it gets a few queries at a time, with only the keys that they can see.
class TiledAttention {
 public:
  TiledAttention(const std::vector<std::int64_t>& lengths, std::int64_t window);

  torch::Tensor operator()(const torch::Tensor& queries, const torch::Tensor& keys, const torch::Tensor& values) const;

  /// Its keys end with its last query. Without a mask, they are the queries' own, and attention is causal.
  struct Tile {
    std::int64_t first_key, first_query, end;
    std::optional<torch::Tensor> mask;
  };

 private:
  std::vector<Tile> tiles_;
};

}  // namespace gputrain::language
