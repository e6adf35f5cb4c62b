#pragma once

#include "gputrain/models/tensor_file.h"
#include "gputrain/train/setup.h"

// What TrainerOptions::skip_frozen means for checkpoints.
namespace gputrain::train {

/// The parameters and buffers that a checkpoint holds, under each of their names.
models::Tensors state_to_save(const Setup& setup);

/// Stands for the frozen parameters among a run's settings. It covers about a thousand values of each. All ranks
/// call it.
std::string frozen_digest(const Setup& setup);

/// Throws an InputError if the checkpoint has a parameter that this run would skip, since it may have been trained.
void require_no_skipped_parameter(const Setup& setup, const models::Tensors& saved);

}  // namespace gputrain::train
