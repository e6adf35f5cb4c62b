#include "gputrain/train/generators.h"

#include "gputrain/comm/communicator.h"
#include "gputrain/core/random.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/models/tensor_file.h"

namespace gputrain::train {

namespace {

void for_each_generator(torch::Device device, const std::function<void(at::Generator&)>& visit) {
  for (const torch::Device each : {torch::Device(torch::kCPU), device}) {
    at::Generator generator = at::globalContext().defaultGenerator(each);
    const std::scoped_lock lock(generator.mutex());
    visit(generator);
    if (device.is_cpu()) return;
  }
}

}  // namespace

torch::Tensor generator_state(torch::Device device) {
  std::vector<torch::Tensor> states;
  for_each_generator(device, [&](const at::Generator& generator) { states.push_back(generator.get_state()); });
  return torch::cat(states);
}

void restore_generators(Group& group, const Path& checkpoint) {
  const std::int64_t bytes = generator_state(group.device()).numel();
  const torch::Tensor rows = torch::empty({group.size(), bytes}, torch::kUInt8);
  const Json found = group.communicator().channel().from_rank_zero([&] {
    const models::Tensors saved = models::read_tensors(checkpoint / "state.safetensors").tensors;
    if (!saved.contains(kGenerators) || saved.at(kGenerators).size(1) != bytes) return false;
    const torch::Tensor& all = saved.at(kGenerators);
    for (int rank = 0; rank < group.size(); ++rank) rows[rank].copy_(all[rank % all.size(0)]);
    return true;
  });
  if (found != true) return;
  group.broadcast(rows);
  std::int64_t begin = 0;
  for_each_generator(group.device(), [&](at::Generator& generator) {
    const std::int64_t length = generator.get_state().numel();
    generator.set_state(rows[group.rank()].narrow(0, begin, length).clone());
    begin += length;
  });
}

void avoid_repeated_state(torch::Device device, const Path& fit) {
  static std::map<Path, std::string> left_by;
  const torch::Tensor state = generator_state(device);
  const std::string checksum = formats::checksum_of({static_cast<const char*>(state.const_data_ptr()), state.nbytes()});
  left_by[fit] = checksum;
  const auto repeats = std::ranges::count_if(left_by, [&](const auto& other) { return other.second == checksum; }) - 1;
  if (repeats == 0) return;
  for_each_generator(device, [&](at::Generator& generator) {
    generator.set_current_seed(core::derive_seed(generator.current_seed(), core::Stream::step, {repeats}));
  });
}

}  // namespace gputrain::train
