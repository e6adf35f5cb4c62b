#include "gputrain/language/memory.h"

#include <algorithm>

#include "gputrain/language/head_loss.h"

namespace gputrain::language {

namespace {

constexpr double kFloatBytes = 4;
// The context, the kernels, and the buffers of cuBLAS and NCCL.
constexpr double kCudaBytes = 1e9;
constexpr double kUnusableShare = 0.1;
constexpr std::int64_t kMostRanksSuggested = 256;

/// Numbers of values, for one block unless they say otherwise.
struct BlockSizes {
  BlockSizes(const DecoderConfig& config, std::int64_t lora_rank) {
    const std::int64_t queries = config.heads * config.head_size, keys = config.kv_heads * config.head_size;
    const std::int64_t hidden = config.hidden, inner = config.intermediate;
    weights = hidden * (2 * queries + 2 * keys + 3 * inner + 2) + (config.qk_norm ? 2 * config.head_size : 0) +
              (config.qkv_bias ? queries + 2 * keys : 0) + (config.output_bias ? hidden : 0) +
              (config.mlp_bias ? 2 * inner + hidden : 0);
    lora = lora_rank * (7 * hidden + 2 * queries + 2 * keys + 3 * inner);
    kept = 2 * hidden + 2 * queries + 2 * keys + 2 * inner + 7 * lora_rank + (config.qk_norm ? queries + keys : 0);
    passing = 4 * inner + 3 * hidden;
  }

  std::int64_t weights;
  std::int64_t lora;
  /// For each token: what the backward pass needs, and the most that it adds for a moment.
  std::int64_t kept;
  std::int64_t passing;
};

double real(std::int64_t count) { return static_cast<double>(count); }

std::int64_t rows_at_once(const MemoryTerms& terms) {
  const std::int64_t share = (terms.batch_size + terms.ranks - 1) / terms.ranks;
  return terms.micro_batch > 0 ? std::min(share, terms.micro_batch) : share;
}

double activation_bytes(const DecoderConfig& config, const MemoryTerms& terms, double width) {
  const BlockSizes block(config, terms.lora_rank);
  const double tokens = real(rows_at_once(terms)) * real(terms.row_length);
  const double kept = real(terms.recompute ? config.layers * config.hidden + block.kept : config.layers * block.kept);
  // A chunk of logits in its own type, in float32, and after the softmax.
  const double logits = std::min(tokens * real(config.vocabulary), real(kLogitsAtOnceOnGpu)) *
                        (2 * kFloatBytes + (terms.half_precision ? width : 0));
  const double head_gradient =
      terms.lora_rank > 0 ? 0 : real(config.vocabulary * config.hidden) * (2 * kFloatBytes + width);
  const double head = std::max(logits + head_gradient / 2, head_gradient) + tokens * real(3 * config.hidden) * width;
  return tokens * kept * width + std::max(head, tokens * real(block.passing) * width);
}

}  // namespace

std::int64_t count_parameters(const DecoderConfig& config) {
  return config.layers * BlockSizes(config, 0).weights +
         (config.vocabulary * (config.tied_embeddings ? 1 : 2) + 1) * config.hidden;
}

MemoryEstimate estimate_memory(const DecoderConfig& config, const MemoryTerms& terms) {
  const BlockSizes block(config, terms.lora_rank);
  const double width = terms.half_precision ? 2 : kFloatBytes;
  const bool trains_all = terms.lora_rank == 0;
  const double frozen = trains_all ? 0 : real(count_parameters(config));
  const double trained = real(trains_all ? count_parameters(config) : config.layers * block.lora);
  const double ranks = real(terms.ranks), shares = terms.shard_parameters ? ranks : 1;
  const double copies = terms.half_precision && !terms.shard_parameters ? width : 0;
  MemoryEstimate estimate{
      .weights = (frozen * width + trained * (kFloatBytes + copies)) / shares,
      .state = trained * kFloatBytes * (1 / shares + terms.moments / (terms.shard_optimizer ? ranks : shares)),
      .activations = activation_bytes(config, terms, width)};
  if (terms.shard_parameters) {
    // The head or a block is in use while the next two arrive. A block's gradient waits in two float32 buffers, and the
    // head's is among the activations.
    const double largest = real(std::max(config.vocabulary * config.hidden, block.weights + block.lora));
    estimate.weights += (largest + 2 * real(block.weights + block.lora)) * width;
    estimate.state += real(trains_all ? block.weights : block.lora) * (2 * kFloatBytes + width);
  }
  estimate.overhead = kCudaBytes + kUnusableShare * estimate.activations;
  return estimate;
}

std::optional<MemoryTerms> terms_that_fit(const DecoderConfig& config, const MemoryTerms& terms, double bytes) {
  const auto with_fewer_rows = [&](MemoryTerms tried) -> std::optional<MemoryTerms> {
    while (estimate_memory(config, tried).total() > bytes) {
      if (rows_at_once(tried) == 1) return std::nullopt;
      tried.micro_batch = (rows_at_once(tried) + 1) / 2;
    }
    return tried;
  };
  const auto on_these_ranks = [&](MemoryTerms tried) {
    if (const auto found = with_fewer_rows(tried)) return found;
    tried.recompute = true;
    return with_fewer_rows(tried);
  };
  MemoryTerms tried = terms;
  if (const auto found = on_these_ranks(tried)) return found;
  tried.half_precision = true;
  if (const auto found = on_these_ranks(tried)) return found;
  tried.shard_parameters = true;
  for (tried.ranks = std::max<std::int64_t>(terms.ranks, 2); tried.ranks <= kMostRanksSuggested; tried.ranks *= 2) {
    if (const auto found = on_these_ranks(tried)) return found;
  }
  return std::nullopt;
}

}  // namespace gputrain::language
