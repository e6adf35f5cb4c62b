#pragma once

#include <filesystem>
#include <string>
#include <torch/nn/module.h>

namespace gputrain {

/// Loads safetensors, or a state dict written by `torch.save`, without running code from it. `file` may also be an
/// index of shards, a folder with a model.safetensors or such an index, or a name that `gputrain fetch` knows. If the
/// file has the layer named `head` in another size, or not at all, that layer keeps its own weights and the result says
/// so, for the log. It also tells of a prefix such as "module." that was dropped, a key such as "state_dict" that was
/// followed, and tensors such as a loss's that were left out; otherwise it is empty.
/// Any other mismatch is an InputError that lists the tensors, and leaves the model as it was.
std::string load_weights(torch::nn::Module& model, const std::filesystem::path& file, const std::string& head = "");

/// Writes the parameters and buffers as safetensors, under PyTorch's names and in its layout.
void save_weights(const torch::nn::Module& model, const std::filesystem::path& file);

}  // namespace gputrain
