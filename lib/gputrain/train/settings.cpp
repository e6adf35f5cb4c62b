#include "gputrain/train/settings.h"

#include <cmath>
#include <fnmatch.h>
#include <numbers>

#include "gputrain/core/clock.h"
#include "gputrain/core/error.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/runs/fits.h"
#include "gputrain/train/best_tracker.h"
#include "gputrain/train/ddp/replica.h"
#include "gputrain/train/frozen_parameters.h"
#include "gputrain/train/optim/algorithm.h"
#include "gputrain/train/tuning.h"

namespace gputrain::train {

namespace {

void check_sharding(const TrainerOptions& options) {
  if (options.graph) throw InputError("a graph cannot replay the gathering of sharded parameters", "leave out --graph");
  if (options.compress_gradients)
    throw InputError("the gradients of sharded parameters cannot be compressed", "leave out --compress-gradients");
  if (options.shard_optimizer == false)
    throw InputError("with sharded parameters the optimizer's state is sharded too", "leave out --shard-optimizer no");
}

}  // namespace

void check_options(const TrainerOptions& options) {
  const auto require = [](bool holds, const char* name, const char* rule) {
    if (!holds)
      throw InputError(fmt::format("TrainerOptions::{} is out of range", name), fmt::format("it must be {}", rule));
  };
  const auto among = [](const std::string& value, std::initializer_list<std::string> choices) {
    return std::ranges::count(choices, value) > 0;
  };
  const auto is_share = [](double value) { return value >= 0 && value < 1; };
  algorithm_of(options);
  require(among(options.schedule, {"constant", "cosine", "step"}), "schedule", "constant, cosine or step");
  require(among(options.precision, {"auto", "fp32", "bf16", "fp16"}), "precision", "auto, fp32, bf16 or fp16");
  require(options.epochs >= 0 && options.max_steps >= 0, "epochs or max_steps", "0 or more");
  require(options.batch_size > 0 && options.micro_batch >= 0, "batch_size or micro_batch", "positive");
  require(options.lr >= 0 && std::isfinite(options.lr) && options.eps > 0, "lr or eps", "positive");
  require(is_share(options.momentum) && is_share(options.beta1) && is_share(options.beta2), "momentum, beta1 or beta2",
          "from 0 up to 1");
  require(weight_decay_of(options) >= 0 && options.clip_norm >= 0, "weight_decay or clip_norm", "0 or more");
  require(options.warmup_steps >= 0 && options.decay_epochs > 0 && options.decay_factor > 0,
          "warmup_steps, decay_epochs or decay_factor", "positive");
  require(options.checkpoint_steps >= 0 && options.checkpoint_seconds >= 0, "checkpoint_steps or checkpoint_seconds",
          "0 or more");
  require(options.keep_checkpoints >= 2, "keep_checkpoints", "at least 2");
  require(options.log_every > 0 && options.workers >= 0, "log_every or workers", "positive");
  require(options.eval_every >= 0 && options.patience >= 0 && options.min_delta >= 0,
          "eval_every, patience or min_delta", "0 or more");
  require(is_share(options.ema_decay), "ema_decay", "from 0 up to 1");
  asked_goal(options);
  if (!options.fit_name.empty() && !runs::is_fit_name(options.fit_name))
    throw InputError(fmt::format("TrainerOptions::fit_name is '{:.120}', which cannot name a folder", options.fit_name),
                     "use up to 100 letters, digits and - _ . =, and begin with a letter or a digit");
  if (options.momentum != 0 && options.optimizer != "sgd")
    throw InputError("momentum is a setting of sgd alone", "add --optimizer sgd, or set beta1 instead");
  if (options.shard_parameters) check_sharding(options);
  if (!options.deadline.empty()) core::parse_deadline(options.deadline, "the deadline", 0);
}

std::size_t group_of(const TrainerOptions& options, const std::vector<std::string>& names) {
  const auto matches = [&](const ParameterGroup& group) {
    return std::ranges::any_of(
        names, [&](const std::string& name) { return ::fnmatch(group.pattern.c_str(), name.c_str(), 0) == 0; });
  };
  return std::ranges::find_if(options.groups, matches) - options.groups.begin();
}

void check_trained_parameters(const TrainerOptions& options, const torch::nn::Module& model) {
  const std::vector<TrainedParameter> trained = trained_parameters(model);
  for (std::size_t group = 0; group < options.groups.size(); ++group) {
    if (std::ranges::none_of(trained, [&](const auto& each) { return group_of(options, each.names) == group; })) {
      throw InputError("the group '" + options.groups[group].pattern + "' has no trained parameter",
                       "parameters have names like " + trained.back().names[0]);
    }
  }
}

double learning_rate(const TrainerOptions& options, std::int64_t step, std::int64_t total_steps, std::int64_t epoch,
                     const Trainer::Schedule& own_schedule) {
  const auto ratio = [](std::int64_t part, std::int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  const double factor = own_schedule ? own_schedule(step, total_steps) : 1;
  if (!(factor >= 0) || std::isinf(factor))
    throw InputError(fmt::format("the schedule gives {} after {} steps", factor, step),
                     "it must give a factor for the learning rate, which is 0 or more");
  if (step < options.warmup_steps) return options.lr * ratio(step + 1, options.warmup_steps) * factor;
  if (own_schedule) return options.lr * factor;
  if (options.schedule == "cosine")
    return options.lr *
           (1 + std::cos(std::numbers::pi * ratio(step - options.warmup_steps, total_steps - options.warmup_steps))) /
           2;
  const std::int64_t decays = options.schedule == "step" ? epoch / options.decay_epochs : 0;
  return options.lr * std::pow(options.decay_factor, static_cast<double>(decays));
}

Json settings_of(const Setup& setup, const Dataset& training, const Dataset* validation) {
  const TrainerOptions& options = setup.options;
  const auto text = [](const auto& value) { return fmt::format("{}", value); };
  std::string groups;
  for (const ParameterGroup& group : options.groups)
    groups +=
        fmt::format("{}:{}:{} ", group.pattern, group.lr_scale, group.weight_decay.value_or(weight_decay_of(options)));
  // A cosine ends with the run, so a longer run follows another curve from its first step on.
  const std::string schedule =
      options.schedule == "cosine" ? fmt::format("cosine over {} epochs or {} steps", options.epochs, options.max_steps)
      : options.schedule == "step"
          ? fmt::format("step, times {} every {} epochs", options.decay_factor, options.decay_epochs)
          : options.schedule;
  Json settings = {{"parameters", formats::checksum_of(core::join(describe_model(*setup.model), "\n")).substr(0, 12)},
                   {"data", training.fingerprint()},
                   {"seed", text(options.seed)},
                   {"batch-size", text(options.batch_size)},
                   {"optimizer", setup.make_optimizer ? "custom " + setup.optimizer_name : options.optimizer},
                   {"lr", text(options.lr)},
                   {"momentum", text(options.momentum)},
                   {"weight-decay", text(weight_decay_of(options))},
                   {"beta1", text(options.beta1)},
                   {"beta2", text(options.beta2)},
                   {"eps", text(options.eps)},
                   {"group", core::trim(groups)},
                   {"clip-norm", text(options.clip_norm)},
                   {"ema-decay", text(options.ema_decay)},
                   {"schedule", setup.schedule ? "custom" : schedule},
                   {"warmup-steps", text(options.warmup_steps)},
                   {"precision", precision_name(setup.precision)},
                   {"sync-batch-norm", text(options.sync_batch_norm)},
                   {"compress-gradients", text(options.compress_gradients)}};
  if (options.skip_frozen) settings["frozen-weights"] = frozen_digest(setup);
  if (validation != nullptr) settings["validation-data"] = validation->fingerprint();
  for (const auto& [name, value] : options.settings) {
    if (settings.contains(name))
      throw InputError("TrainerOptions::settings has '" + name + "', which is one of the Trainer's own",
                       "give yours another name");
    settings[name] = value;
  }
  return settings;
}

bool check_unchanged(const Json& saved, const Json& now, const std::vector<std::string>& accepted,
                     const std::string& run) {
  std::vector<std::string> refused;
  std::string options;
  bool changed = false;
  for (const auto& [name, value] : now.items()) {
    if (!saved.contains(name) || saved[name] == value) continue;
    const std::string change = fmt::format("{} was {} and is now {}", name, saved[name].dump(), value.dump());
    if (std::ranges::count(accepted, name) > 0) {
      core::log_notice("going on although " + change);
      changed = true;
    } else {
      refused.push_back(change);
      options += " --accept-change " + name;
    }
  }
  if (refused.empty()) return changed;
  throw InputError(
      fmt::format("{} was started with other settings: {}", run, core::join(refused, "; ")),
      fmt::format("use the earlier settings, or another --run-dir, or go on from its checkpoint with{}", options));
}

}  // namespace gputrain::train
