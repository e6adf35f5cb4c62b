#include "gputrain/train/own_loop/rank_tensors.h"

#include <fmt/ranges.h>

#include "gputrain/comm/communicator.h"
#include "gputrain/formats/checksum.h"

namespace gputrain::train {

using models::Tensors;
using torch::Tensor;

Tensors host_copies(const Tensors& tensors) {
  Tensors copies;
  for (const auto& [key, tensor] : tensors) {
    const Tensor dense = tensor.is_sparse() ? tensor.detach().to_dense() : tensor.detach();
    copies[key] = torch::empty(tensor.sizes(), tensor.scalar_type()).copy_(dense);
  }
  return copies;
}

Tensors broadcast_tensors(Group& group, const Tensors& tensors, int root) {
  if (group.size() == 1) return tensors;
  const bool sends = group.rank() == root;
  Json mine = Json::array();
  for (const auto& [key, tensor] : sends ? tensors : Tensors())
    mine.push_back(Json::array({key, static_cast<int>(tensor.scalar_type()), tensor.sizes().vec()}));
  const Json table =
      group.communicator().channel().gather_and_decide(mine, [&](const std::vector<Json>& all) { return all[root]; });
  Tensors received;
  for (const Json& row : table) {
    // Also on the root, whose tensors may be a file that can only be read.
    const Tensor tensor =
        torch::empty(row[2].get<std::vector<std::int64_t>>(), static_cast<torch::Dtype>(row[1].get<int>()));
    if (sends) tensor.copy_(tensors.at(row[0]));
    group.broadcast(tensor, root);
    received[row[0]] = tensor;
  }
  return received;
}

std::string key_of_rank(int rank, const std::string& key) { return fmt::format("rank{}/{}", rank, key); }

Tensors gather_differences(Group& group, const Tensors& own) {
  if (group.size() == 1) return {};
  Json digests = Json::object();
  for (const auto& [key, tensor] : own) {
    const std::string_view bytes(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
    digests[key] = fmt::format("{} {}", formats::checksum_of(bytes), tensor.sizes().vec());
  }
  const Json of_rank_zero = group.communicator().channel().from_rank_zero([&] { return digests; });
  Tensors different, all;
  for (const auto& [key, tensor] : own) {
    if (of_rank_zero.value(key, Json()) != digests[key]) different[key_of_rank(group.rank(), key)] = tensor;
  }
  for (int rank = 1; rank < group.size(); ++rank) {
    Tensors theirs = broadcast_tensors(group, different, rank);
    if (group.rank() == 0) all.merge(theirs);
  }
  return all;
}

std::string find_drifted(Group& group, const Tensors& weights) {
  // Processors of different kinds may round an update differently.
  constexpr double kTolerance = 1e-5;
  if (group.size() == 1 || weights.empty()) return "";
  std::vector<Tensor> sums;
  for (const auto& [key, weight] : weights) {
    const Tensor values = weight.is_complex() ? torch::view_as_real(weight.detach()) : weight.detach();
    sums.push_back(torch::stack({values.sum(torch::kFloat64), values.abs().sum(torch::kFloat64)}).to(group.device()));
  }
  const Tensor all = group.all_gather(torch::stack(sums)).cpu();
  const Tensor drifted = ((all - all[0]).abs().amax({0, 2}) > kTolerance * all[0].select(1, 1)).nonzero();
  return drifted.numel() == 0 ? "" : std::next(weights.begin(), drifted[0].item<std::int64_t>())->first;
}

}  // namespace gputrain::train
