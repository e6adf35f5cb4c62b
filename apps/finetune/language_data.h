#pragma once

#include "gputrain/language/packing.h"
#include "request.h"

namespace gputrain::app {

struct LanguageData {
  /// Null for an evaluation.
  std::shared_ptr<const language::PackedRows> training;
  /// Null if there is nothing to validate on.
  std::shared_ptr<const language::PackedRows> validation;
  /// For the trained weights to carry, so that an evaluation can tell what they have seen.
  models::Metadata record;
};

/// Prepares the tokens if that has not been done. With `speaks`, it says what it has found. `weights` is the metadata
/// of the weights: an evaluation is refused if it would hold out examples that they were trained on.
LanguageData open_language_data(const FinetuneRequest& request, const Path& model,
                                const language::DecoderConfig& config, const models::Metadata& weights, bool speaks);

}  // namespace gputrain::app
