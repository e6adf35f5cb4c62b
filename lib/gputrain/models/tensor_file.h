#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <torch/nn/module.h>

#include "gputrain/core/files.h"

namespace gputrain::models {

using Tensors = std::map<std::string, torch::Tensor>;
using Metadata = std::map<std::string, std::string>;

/// Parameters and buffers under their state-dict names. A shared one appears under each of its names.
Tensors state_of(const torch::nn::Module& model);

/// Gives a tensor's values when its turn comes, so that only one is in memory at a time.
using Fetch = std::function<torch::Tensor(const std::string& name)>;

/// Hands a safetensors file to `sink` in pieces. The tensors may have any device and strides. With `fetch`, only their
/// names, shapes and types are used.
void write_tensors(const Tensors& tensors, Metadata metadata, const std::function<void(std::string_view)>& sink,
                   const Fetch& fetch = {});

/// A short text that is the same for equal weights, leaving out the layer named `except`.
std::string digest_of(const torch::nn::Module& model, const std::string& except);

struct TensorFile {
  Tensors tensors;  ///< Read-only views of the mapped file, which they keep open.
  Metadata metadata;
  /// For a file from `torch.save`: as in formats::TorchFile.
  std::set<std::string> wrappers;
  std::set<std::string> others;
};

/// Reads one safetensors file.
TensorFile read_tensors(const Path& file);

/// If `tensor` is a view of a mapped file, what has been read of it no longer counts as this process's memory. It keeps
/// its values.
void forget_pages(const torch::Tensor& tensor);

/// Reads a model's weights: safetensors, a file from `torch.save`, an index of shards of either kind, or a folder that
/// has one of these under Hugging Face's name for it. Safetensors are mapped, and not copied. `whole` is as for
/// formats::read_torch_file. A file of another kind is an InputError that names the kind.
TensorFile read_model_tensors(const Path& path, bool whole = false);

}  // namespace gputrain::models
