#pragma once

#include "gputrain/language/adapter.h"

namespace gputrain::language {

/// A model as Hugging Face stores it.
struct StoredModel {
  Path folder;
  DecoderConfig config;
  /// Mapped from the files, and exactly those that a Decoder without LoRA has.
  models::Tensors tensors;
  models::Metadata metadata;
};

/// Throws an InputError unless the folder's tensors are those that `config` describes.
StoredModel read_model(const Path& folder, DecoderConfig config);

/// Throws an InputError unless the adapter was made for a model of this shape.
void check_adapter_fits(const Adapter& adapter, const DecoderConfig& config);

/// A short text that tells apart the versions of a model. It reads only samples of each tensor.
std::string sampled_digest(const models::Tensors& tensors);

/// Gives each parameter its value. Those of LoRA come from `adapter`, or else start as in PEFT, from `seed`.
void load_decoder(Decoder& decoder, const StoredModel& model, const models::Tensors& adapter, std::uint64_t seed);

/// Writes config.json and the weights in `dtype`, one tensor at a time, with `adapter` merged into them.
/// Gives the norm of the rounding error in the merged weights, as a share of the norm of the adapter's change.
double write_model(const StoredModel& model, const Adapter& adapter, torch::Dtype dtype, const Path& folder);

/// The tokenizer's files and the settings for generation, as far as `from` has them.
void copy_tokenizer(const Path& from, const Path& to);

/// `fill` works in a hidden folder, which then takes the place of `folder`, so that nobody finds a part of one.
void replace_folder(const Path& folder, const std::function<void(const Path&)>& fill);

}  // namespace gputrain::language
