#pragma once

#include "gputrain/language/decoder.h"
#include "gputrain/models/tensor_file.h"

namespace gputrain::language {

inline constexpr std::int64_t kHighestLoraRank = 4096;

/// A LoRA adapter as PEFT stores it.
struct Adapter {
  /// adapter_config.json.
  Json config;
  std::int64_t rank = 0;
  double alpha = 0;
  /// What the low-rank product is multiplied by.
  double scale = 0;
  /// Under the Decoder's names. A new adapter has none.
  models::Tensors tensors;
  models::Metadata metadata;

  LoraOptions options() const;
};

/// For every linear layer but the head.
Adapter new_adapter(std::int64_t rank, double alpha);

/// Throws an InputError that names any setting which is not implemented.
Adapter read_adapter(const Path& folder);

/// Writes the two files of the adapter.
void write_adapter(const Adapter& adapter, const Path& folder);

bool is_lora_parameter(const std::string& name);

/// The weight `name` with the adapter's product added, in float32; or `weight` itself, if its layer has no adapter.
torch::Tensor merged_weight(const Adapter& adapter, const std::string& name, const torch::Tensor& weight);

}  // namespace gputrain::language
