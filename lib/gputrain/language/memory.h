#pragma once

#include <optional>
#include <string>

#include "gputrain/language/config.h"

namespace gputrain::language {

/// The settings of a run that decide how much memory it needs.
struct MemoryTerms {
  std::int64_t ranks = 1;
  std::int64_t batch_size = 1;
  std::int64_t micro_batch = 0;
  std::int64_t row_length = 1;
  std::int64_t lora_rank = 0;
  /// How many numbers the optimizer keeps for each trained one.
  int moments = 2;
  bool half_precision = true;
  bool recompute = false;
  bool shard_optimizer = false;
  bool shard_parameters = false;
};

/// Bytes on each GPU, at the peak of a step whose rows are full.
struct MemoryEstimate {
  double weights = 0;
  /// The gradients and the optimizer's state.
  double state = 0;
  double activations = 0;
  /// CUDA's own needs, and what its allocator cannot reuse.
  double overhead = 0;

  double total() const { return weights + state + activations + overhead; }
};

std::int64_t count_parameters(const DecoderConfig& config);
MemoryEstimate estimate_memory(const DecoderConfig& config, const MemoryTerms& terms);

/// The change that costs least speed among those that bring the total within `bytes`, which may be no change. More
/// ranks are the last resort.
std::optional<MemoryTerms> terms_that_fit(const DecoderConfig& config, const MemoryTerms& terms, double bytes);

}  // namespace gputrain::language
