#pragma once

#include <cstdint>
#include <vector>

#include "gputrain/core/files.h"
#include "gputrain/formats/json.h"

namespace gputrain::language {

/// The fields have the meaning that `transformers` gives them.
struct RotaryConfig {
  enum class Scaling { none, linear, llama3, yarn };
  Scaling scaling = Scaling::none;
  double theta = 0;
  double factor = 1;
  double original_positions = 0;
  double low_freq_factor = 0;
  double high_freq_factor = 0;
  double beta_fast = 0;
  double beta_slow = 0;
  bool truncate = true;
  double attention_factor = 1;
};

/// A model of the Llama family, from its config.json.
struct DecoderConfig {
  std::int64_t vocabulary = 0;
  std::int64_t hidden = 0;
  std::int64_t intermediate = 0;
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;
  std::int64_t max_positions = 0;
  /// Its row of the embedding gets no gradient from the input. -1 for none.
  std::int64_t pad_token = -1;
  double norm_eps = 0;
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  /// For each layer, how many tokens a token sees, with itself. 0 is all of its example.
  std::vector<std::int64_t> windows;
  RotaryConfig rotary;
  Json json;
};

/// Throws an InputError that names any setting which is not implemented.
DecoderConfig read_decoder_config(const Path& folder);

}  // namespace gputrain::language
