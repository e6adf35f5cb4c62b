#pragma once

#include <torch/types.h>

namespace gputrain::language {

/// Enough rows for a fast matrix product even with 150,000 words, and still well under a gigabyte on a GPU. The CPU
/// is as fast with fewer.
inline constexpr std::int64_t kLogitsAtOnceOnGpu = std::int64_t{1} << 26;
inline constexpr std::int64_t kLogitsAtOnceOnCpu = std::int64_t{1} << 23;

/// The cross-entropy of the logits `hidden` x `weight`', summed over the rows, in float32. Only a chunk of the logits
/// exists at a time, and its gradients are computed at once, so that none is kept or computed twice.
torch::Tensor head_loss(const torch::Tensor& hidden, const torch::Tensor& weight, const torch::Tensor& targets);

}  // namespace gputrain::language
