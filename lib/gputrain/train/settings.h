#pragma once

#include <string>
#include <vector>

#include "gputrain/formats/json.h"
#include "gputrain/train/setup.h"

namespace gputrain::train {

/// Throws an InputError for a value out of range.
void check_options(const TrainerOptions& options);

/// What a resumed run must have in common with its checkpoint, by name. All values are text.
Json settings_of(const Setup& setup, const Dataset& training, const Dataset* validation);

/// Throws, naming each difference, unless it is accepted. A name that only one side has is no difference, so that a
/// later release may add settings. Returns whether there was any.
bool check_unchanged(const Json& saved, const Json& now, const std::vector<std::string>& accepted,
                     const std::string& run);

/// The first of the options' groups that matches any of a parameter's names; `groups.size()` for none.
std::size_t group_of(const TrainerOptions& options, const std::vector<std::string>& names);
/// Throws an InputError unless the model has a parameter to train, and one in each group.
void check_trained_parameters(const TrainerOptions& options, const torch::nn::Module& model);

/// The rate for the update that follows `step` finished ones.
double learning_rate(const TrainerOptions& options, std::int64_t step, std::int64_t total_steps, std::int64_t epoch,
                     const Trainer::Schedule& own_schedule = {});

}  // namespace gputrain::train
