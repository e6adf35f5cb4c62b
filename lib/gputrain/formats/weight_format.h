#pragma once

#include <string>
#include <string_view>

namespace gputrain::formats {

enum class WeightFormat { safetensors, torch, shard_index };

/// Tells the format from a file's first bytes. What people often take for weights, such as a Git LFS pointer or an ONNX
/// model, is an InputError that says what `name` is. All else counts as safetensors, which have no signature.
WeightFormat weight_format(std::string_view bytes, const std::string& name);

}  // namespace gputrain::formats
