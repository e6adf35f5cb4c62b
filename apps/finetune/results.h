#pragma once

#include "gputrain/language/model_folder.h"
#include "request.h"

// The folders that Hugging Face's libraries load. They are made from files, so no rank needs the whole model.
namespace gputrain::app {

/// Keys in the metadata: the digest of the weights that an adapter was trained on, and of the adapter in a merged
/// model.
inline constexpr const char* kBaseWeightsKey = "base_weights";
inline constexpr const char* kMergedAdapterKey = "merged_adapter";

/// Writes `adapter/` or `model/` from a finished run's weights. `dtype` is the one that the run computed in.
void write_result(const Path& run, const FinetuneRequest& request, language::StoredModel base,
                  language::Adapter adapter, torch::Dtype dtype);

/// `precision` is the option's value, and "auto" keeps the type of the base model.
void write_merged(const FinetuneRequest& request, language::StoredModel base, const language::Adapter& adapter,
                  const std::string& precision);

}  // namespace gputrain::app
