#pragma once

#include <memory>

#include "gputrain/core/environment.h"
#include "gputrain/datasets/token_file.h"

namespace gputrain::datasets {

struct TokenRequest {
  /// JSON Lines, plain text, or a token file.
  Path data;
  /// The folder with the model's tokenizer. A token file needs none.
  Path model;
  std::int64_t max_length = 0;
  /// A Jinja file to use in place of the model's chat template. May be empty.
  Path chat_template;
};

/// The tokens of the data, with at least one example. Unless the cache has them, Hugging Face's tokenizer is run first,
/// which may take minutes. Any number of processes may ask at once: one prepares, and the others wait for it.
std::shared_ptr<const TokenFile> open_tokens(const TokenRequest& request, const Environment& environment);

}  // namespace gputrain::datasets
