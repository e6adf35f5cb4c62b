#pragma once

#include "gputrain/comm/group.h"
#include "gputrain/models/tensor_file.h"

namespace gputrain::train {

/// The states of LibTorch's default generators for the CPU and for `device`, under their names in a checkpoint.
models::Tensors generator_states(torch::Device device);

/// With the same ranks, each gets its own states from `saved`. With others, a generator that the program has seeded
/// alike on all ranks goes on from rank 0's state, and one that it has not gets a new seed from its own and `step`. All
/// ranks call it.
void restore_generators(Group& group, const models::Tensors& saved, std::int64_t step, bool has_same_ranks);

}  // namespace gputrain::train
