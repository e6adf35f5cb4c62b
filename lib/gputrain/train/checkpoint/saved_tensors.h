#pragma once

#include "gputrain/comm/group.h"
#include "gputrain/models/tensor_file.h"

namespace gputrain::train {

/// Throws an InputError unless the checkpoint has a tensor of that name and shape.
const torch::Tensor& saved_as(const models::Tensors& saved, const std::string& name, c10::IntArrayRef shape);

/// How a checkpoint holds state that is no tensor.
torch::Tensor bytes_as_tensor(std::string bytes);
/// Gives every rank such bytes, of a checkpoint that rank 0 has read.
std::string broadcast_bytes(Group& group, const models::Tensors& saved, const std::string& name);

}  // namespace gputrain::train
