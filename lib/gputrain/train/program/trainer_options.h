#pragma once

#include "gputrain/cli/options.h"
#include "gputrain/train/trainer.h"

namespace gputrain::app {

/// The command-line options that fill TrainerOptions, whatever is trained.
std::vector<cli::Option> trainer_options(const TrainerOptions& usual);
/// Changes the defaults in `options`. Throws on all that the Trainer would refuse without seeing the model.
TrainerOptions read_trainer_options(const cli::Arguments& arguments, TrainerOptions options);

}  // namespace gputrain::app
