#pragma once

#include "gputrain/comm/group.h"
#include "gputrain/core/files.h"

// A step seeds the random generators, but a validation and the code after a fit go on from where the step left them.
// That code may make the next fit's model and data. So a checkpoint that either follows has every rank's generators.
namespace gputrain::train {

/// Their name in a checkpoint's state.safetensors, where they have a row for each rank.
inline constexpr const char* kGenerators = "generators";

/// The state of this rank's default generators, as bytes.
torch::Tensor generator_state(torch::Device device);

/// All ranks call it, and rank 0 reads. A checkpoint without generators, or with those of another kind of device,
/// changes nothing.
void restore_generators(Group& group, const Path& checkpoint);

/// Fits with the same seed and length leave the generators in the same state, so the models that are made after them
/// would be copies. Called at the end of each fit, this seeds the generators anew if an earlier one left them so.
void avoid_repeated_state(torch::Device device, const Path& fit);

}  // namespace gputrain::train
