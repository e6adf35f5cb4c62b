#include "gputrain/train/checkpoint/saved_tensors.h"

#include <fmt/ranges.h>

#include "gputrain/comm/communicator.h"

namespace gputrain::train {

const torch::Tensor& saved_as(const models::Tensors& saved, const std::string& name, c10::IntArrayRef shape) {
  const auto found = saved.find(name);
  if (found != saved.end() && found->second.sizes() == shape) return found->second;
  throw InputError(fmt::format("the checkpoint has no {} of shape [{}]", name, fmt::join(shape.vec(), ", ")),
                   "it is another model's: use another --run-dir, and --weights to start from it");
}

torch::Tensor bytes_as_tensor(std::string bytes) {
  return torch::from_blob(bytes.data(), {std::ssize(bytes)}, torch::kUInt8).clone();
}

std::string broadcast_bytes(Group& group, const models::Tensors& saved, const std::string& name) {
  const std::int64_t length =
      group.communicator().channel().from_rank_zero([&] { return saved.contains(name) ? saved.at(name).numel() : 0; });
  std::string bytes(length, '\0');
  const torch::Tensor view = torch::from_blob(bytes.data(), {length}, torch::kUInt8);
  if (group.rank() == 0) view.copy_(saved_as(saved, name, view.sizes()));
  // In pieces, because they pass through the GPU.
  constexpr std::int64_t kPieceBytes = 64 << 20;
  for (const torch::Tensor& piece : view.split(kPieceBytes)) group.broadcast(piece);
  return bytes;
}

}  // namespace gputrain::train
