#pragma once

#include "gputrain/comm/group.h"
#include "gputrain/models/tensor_file.h"

// Moves named tensors between the ranks' hosts, since only rank 0 touches the run directory. All ranks make each call.
namespace gputrain::train {

/// Dense copies on the host.
models::Tensors host_copies(const models::Tensors& tensors);

/// The host tensors of `root`, whose names and shapes the others need not know.
models::Tensors broadcast_tensors(Group& group, const models::Tensors& tensors, int root);

/// The name in a checkpoint of a tensor in which `rank` differs from rank 0.
std::string key_of_rank(int rank, const std::string& key);

/// Those of the other ranks' dense host tensors that differ from rank 0's, under `key_of_rank`.
models::Tensors gather_differences(Group& group, const models::Tensors& own);

/// The name of a weight that is not the same on all ranks, beyond rounding; or empty.
std::string find_drifted(Group& group, const models::Tensors& weights);

}  // namespace gputrain::train
