#include "gputrain/language/token_batch.h"

#include "gputrain/device/streams.h"

namespace gputrain::language {

TokenBatch flatten_rows(const Batch& rows, torch::Device device) {
  const torch::Tensor dense_tokens = rows[0].contiguous(), dense_roles = rows[1].contiguous();
  const auto* tokens = dense_tokens.const_data_ptr<std::int32_t>();
  const auto role = [roles = dense_roles.const_data_ptr<std::uint8_t>()](std::int64_t place) {
    return static_cast<TokenRole>(roles[place]);
  };
  const std::int64_t places = dense_tokens.numel();
  TokenBatch batch;
  std::vector<std::int64_t> ids, positions, predicting, targets, offsets = {0};
  for (std::int64_t begin = 0; begin < places; ++begin) {
    if (role(begin) != TokenRole::first) continue;
    std::int64_t end = begin + 1, length = 0;
    for (; end < places && role(end) >= TokenRole::context; ++end) {
      if (role(end) != TokenRole::trained) continue;
      length = end - begin;
      predicting.push_back(offsets.back() + length - 1);
      targets.push_back(tokens[end]);
    }
    for (std::int64_t position = 0; position < length; ++position) {
      ids.push_back(tokens[begin + position]);
      positions.push_back(position);
    }
    batch.lengths.push_back(length);
    batch.tokens += end - begin;
    offsets.push_back(std::ssize(ids));
  }

  std::vector<std::int64_t> all, sizes;
  for (const auto* part : {&ids, &positions, &predicting, &targets, &offsets}) {
    all.insert(all.end(), part->begin(), part->end());
    sizes.push_back(std::ssize(*part));
  }
  const torch::Tensor host = torch::from_blob(all.data(), {std::ssize(all)}, torch::kInt64);
  const auto parts = (device.is_cpu() ? host.clone() : device::pinned_copy(host).to(device, /*non_blocking=*/true))
                         .split_with_sizes(sizes);
  batch.ids = parts[0];
  batch.positions = parts[1];
  batch.predicting = parts[2];
  batch.targets = parts[3];
  batch.offsets = parts[4].to(torch::kInt32);
  return batch;
}

}  // namespace gputrain::language
