#include "gputrain/train/own_loop/generators.h"

#include "gputrain/core/random.h"
#include "gputrain/train/own_loop/rank_tensors.h"

namespace gputrain::train {

namespace {

std::map<std::string, at::Generator> default_generators(torch::Device device) {
  std::map<std::string, at::Generator> generators;
  for (const torch::Device each : {torch::Device(torch::kCPU), device})
    generators["generator." + c10::DeviceTypeName(each.type(), true)] = at::globalContext().defaultGenerator(each);
  return generators;
}

}  // namespace

models::Tensors generator_states(torch::Device device) {
  models::Tensors states;
  for (auto& [key, generator] : default_generators(device)) {
    const std::scoped_lock lock(generator.mutex());
    states[key] = generator.get_state();
  }
  return states;
}

void restore_generators(Group& group, const models::Tensors& saved, std::int64_t step, bool has_same_ranks) {
  for (auto& [key, generator] : default_generators(group.device())) {
    // The seed shows what the program meant, even if the ranks have since drawn different amounts.
    const torch::Tensor seeds =
        group.all_gather(torch::scalar_tensor(static_cast<std::int64_t>(generator.current_seed()), torch::kInt64));
    const bool follows_rank_zero = seeds[group.rank()].equal(seeds[0]);
    auto found = has_same_ranks ? saved.find(key_of_rank(group.rank(), key)) : saved.end();
    if (found == saved.end() && (has_same_ranks || follows_rank_zero)) found = saved.find(key);
    const std::scoped_lock lock(generator.mutex());
    if (found != saved.end()) {
      generator.set_state(found->second.clone());
    } else {
      generator.set_current_seed(core::derive_seed(generator.current_seed(), core::Stream::step, {step}));
    }
  }
}

}  // namespace gputrain::train
