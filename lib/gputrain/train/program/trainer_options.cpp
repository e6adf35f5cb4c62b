#include "gputrain/train/program/trainer_options.h"

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/runs/metric_goal.h"
#include "gputrain/train/optim/algorithm.h"
#include "gputrain/train/settings.h"

namespace gputrain::app {

namespace {

constexpr std::int64_t kMany = 1'000'000'000'000;

ParameterGroup parse_group(const std::string& text) {
  const auto pieces = core::split(text, ':');
  const auto scale = pieces.size() > 1 ? core::parse_number(pieces[1]) : std::nullopt;
  const auto decay = pieces.size() > 2 ? core::parse_number(pieces[2]) : std::nullopt;
  if (!scale || *scale < 0 || pieces.size() > 3 || (pieces.size() == 3 && !(decay >= 0))) {
    throw InputError(fmt::format("--group is '{:.80}'", text),
                     "write PATTERN:RATE_FACTOR[:WEIGHT_DECAY], as in 'fc.*:10' or '*.bias:1:0'");
  }
  return {pieces[0], *scale, decay};
}

template <typename Number>
std::string shown(Number value) {
  return core::replace_all(fmt::format("{}", value), "e-0", "e-");
}

// For an option whose 0 means "none".
template <typename Number>
std::string shown_if_set(Number value) {
  return value == 0 ? "" : shown(value);
}

void read_length(const cli::Arguments& arguments, TrainerOptions& options) {
  if (!arguments.has("epochs") && !arguments.has("max-steps")) return;
  options.epochs = arguments.integer("epochs", 1, 1'000'000).value_or(0);
  options.max_steps = arguments.integer("max-steps", 1, kMany).value_or(0);
}

void read_update(const cli::Arguments& arguments, TrainerOptions& options) {
  options.optimizer = arguments.choice("optimizer", train::algorithm_names());
  options.lr = *arguments.number("lr", 0, 1e38);
  const bool has_momentum = arguments.has("momentum") || options.optimizer == "sgd";
  options.momentum = has_momentum ? *arguments.number("momentum", 0, 0.999999) : 0;
  options.weight_decay = arguments.number("weight-decay", 0, 1e6);
  options.beta1 = *arguments.number("beta1", 0, 0.999999);
  options.beta2 = *arguments.number("beta2", 0, 0.999999);
  options.eps = *arguments.number("eps", 1e-30, 1e6);
  // The first match counts, so those of the command line come before the program's.
  std::vector<ParameterGroup> groups;
  for (const std::string& group : arguments.all("group")) groups.push_back(parse_group(group));
  for (const ParameterGroup& group : options.groups) {
    if (std::ranges::count(groups, group.pattern, &ParameterGroup::pattern) == 0) groups.push_back(group);
  }
  options.groups = std::move(groups);
  options.clip_norm = arguments.number("clip-norm", 0, 1e30).value_or(0);
  options.ema_decay = arguments.number("ema-decay", 0, 0.9999999).value_or(0);
  options.schedule = arguments.choice("schedule", {"constant", "cosine", "step"});
  options.warmup_steps = *arguments.integer("warmup-steps", 0, kMany);
  options.decay_epochs = *arguments.integer("decay-epochs", 1, kMany);
  options.decay_factor = *arguments.number("decay-factor", 1e-30, 1);
}

void read_speed(const cli::Arguments& arguments, TrainerOptions& options) {
  options.precision = arguments.choice("precision", {"auto", "fp32", "bf16", "fp16"});
  if (arguments.has("shard-optimizer")) options.shard_optimizer = arguments.flag("shard-optimizer");
  for (const auto& [name, field] : {std::pair("sync-batch-norm", &options.sync_batch_norm),
                                    {"compress-gradients", &options.compress_gradients},
                                    {"tf32", &options.tf32},
                                    {"deterministic", &options.deterministic},
                                    {"graph", &options.graph}}) {
    if (arguments.has(name)) *field = arguments.flag(name);
  }
  options.workers = static_cast<int>(arguments.integer("workers", 1, 1024).value_or(options.workers));
}

void read_saving(const cli::Arguments& arguments, TrainerOptions& options) {
  options.run_dir = arguments.text("run-dir");
  if (core::parse_number(arguments.text("checkpoint-every"))) {
    options.checkpoint_steps = *arguments.integer("checkpoint-every", 1, kMany);
  } else if (const auto every = arguments.duration("checkpoint-every")) {
    options.checkpoint_seconds = every->count();
  }
  options.keep_checkpoints = static_cast<int>(*arguments.integer("keep-checkpoints", 2, INT32_MAX));
  for (const std::string& names : arguments.all("accept-change"))
    options.accept_change = core::concatenated(options.accept_change, core::split(names, ','));
  if (!arguments.text("deadline").empty() || arguments.has("deadline"))
    options.deadline = core::format_date(
        core::parse_deadline(arguments.text("deadline"), arguments.label("deadline"), core::wall_time()));
  options.log_every = *arguments.integer("log-every", 1, kMany);
}

void read_validation(const cli::Arguments& arguments, TrainerOptions& options) {
  if (arguments.has("no-eval")) options.no_eval = arguments.flag("no-eval");
  options.eval_every = arguments.integer("eval-every", 0, kMany).value_or(0);
  options.best_metric = arguments.text("best-metric");
  if (arguments.has("best-metric")) runs::parse_goal(options.best_metric, arguments.label("best-metric"));
  options.patience = arguments.integer("patience", 0, kMany).value_or(0);
  options.min_delta = *arguments.number("min-delta", 0, 1e38);
  if (arguments.has("min-delta") && !arguments.has("patience") && options.patience == 0)
    throw InputError(arguments.label("min-delta") + " has no effect without --patience", "add that, or leave it out");
  if (!options.no_eval) return;
  for (const char* name : {"eval-every", "best-metric", "patience"}) {
    if (arguments.has(name) && arguments.text(name) != "0")
      throw InputError(arguments.label(name) + " needs validation, which --no-eval switches off", "leave one out");
  }
  options.eval_every = options.patience = 0;
  options.best_metric.clear();
}

}  // namespace

std::vector<cli::Option> trainer_options(const TrainerOptions& usual) {
  const std::string epochs =
      usual.epochs == 0 && usual.max_steps > 0
          ? ""
          : fmt::format(" (default: {}, unless --max-steps is given)", std::max<std::int64_t>(usual.epochs, 1));
  const std::string steps =
      usual.max_steps == 0 ? "" : fmt::format(" (default: {}, unless --epochs is given)", usual.max_steps);
  const std::string sharding = !usual.shard_optimizer   ? "on the CPU, not on GPUs"
                               : *usual.shard_optimizer ? "yes"
                                                        : "no";
  const std::string saves = usual.checkpoint_seconds == TrainerOptions().checkpoint_seconds
                                ? "15 minutes"
                                : fmt::format("{} seconds", usual.checkpoint_seconds);
  return {
      {"epochs", "N", "how many passes over the data" + epochs},
      {"max-steps", "N", "end at this step, counted from the start of the run" + steps},
      {"batch-size", "N", "samples in a step, over all ranks", shown(usual.batch_size)},
      {"micro-batch", "N", "the most samples that a rank puts through the model at once",
       shown_if_set(usual.micro_batch)},
      {"seed", "N", "decides the first weights, the order of samples and their augmentation", shown(usual.seed)},
      {"optimizer", "NAME", core::join(train::algorithm_names(), ", "), usual.optimizer},
      {"lr", "X", "learning rate", shown(usual.lr)},
      {"momentum", "X", "for sgd", shown(usual.momentum)},
      {"weight-decay", "X",
       usual.weight_decay ? "pulls the weights towards 0" : "(default: 0.01 for adamw, and otherwise 0)",
       usual.weight_decay ? shown(*usual.weight_decay) : ""},
      {"beta1", "X", "for adam and adamw", shown(usual.beta1)},
      {"beta2", "X", "for adam and adamw", shown(usual.beta2)},
      {"eps", "X", "for adam and adamw", shown(usual.eps)},
      {"group", "SPEC", "PATTERN:RATE_FACTOR[:WEIGHT_DECAY] for the parameters whose names match", "", true},
      {"clip-norm", "X", "limit the norm of all gradients together", shown_if_set(usual.clip_norm)},
      {"ema-decay", "X", "validate and keep a moving average of the weights, with a decay such as 0.999",
       shown_if_set(usual.ema_decay)},
      {"schedule", "NAME", "constant, cosine or step", usual.schedule},
      {"warmup-steps", "N", "raise the learning rate evenly over the first steps", shown(usual.warmup_steps)},
      {"decay-epochs", "N", "for the step schedule: how often the learning rate drops", shown(usual.decay_epochs)},
      {"decay-factor", "X", "for the step schedule: what it is multiplied by", shown(usual.decay_factor)},
      {"precision", "NAME", "fp32, bf16 or fp16; auto is the fastest that the hardware has", usual.precision},
      {"shard-optimizer", "yes|no",
       "each rank keeps only its part of the optimizer's state (default: " + sharding + ")"},
      cli::switch_option("sync-batch-norm", "batch norm takes its statistics from all ranks", usual.sync_batch_norm),
      cli::switch_option("compress-gradients", "send gradients as bf16, for slow networks", usual.compress_gradients),
      cli::switch_option("tf32", "on GPUs, let fp32 products use TF32", usual.tf32),
      cli::switch_option("deterministic", "on GPUs, use only kernels that repeat exactly", usual.deterministic),
      cli::switch_option("graph", "on GPUs, replay each step from a captured graph, which speeds up small models most",
                         usual.graph),
      {"workers", "N",
       usual.workers == 0 ? "loader threads for each rank (default: by its CPUs)" : "loader threads for each rank",
       shown_if_set(usual.workers)},
      {"run-dir", "D", "where checkpoints and logs go; the same command with the same one resumes", usual.run_dir},
      {"checkpoint-every", "STEPS|T",
       fmt::format(
           "a run saves after each epoch and every {0}; a number of steps adds saves, and a duration such as 5m "
           "replaces the {0}",
           saves),
       shown_if_set(usual.checkpoint_steps)},
      {"keep-checkpoints", "N", "how many of the newest to keep, besides the best", shown(usual.keep_checkpoints)},
      {"accept-change", "NAME", "resume although this setting has changed", "", true},
      {"deadline", "T", "save and stop before this duration or date", usual.deadline},
      {"log-every", "STEPS", "how often to write metrics", shown(usual.log_every)},
      {"eval-every", "STEPS", "validate this often, in place of after each epoch", shown_if_set(usual.eval_every)},
      {"best-metric", "NAME[:max|:min]",
       usual.best_metric.empty()
           ? "the validation metric that chooses best.safetensors (default: accuracy, or else loss)"
           : "the validation metric that chooses best.safetensors",
       usual.best_metric},
      {"patience", "N", "finish early after N validations in a row without a better best metric; 0 is never",
       shown_if_set(usual.patience)},
      {"min-delta", "X", "for --patience: an improvement must be larger than this", shown(usual.min_delta)},
      cli::switch_option("no-eval", "do not validate", usual.no_eval)};
}

TrainerOptions read_trainer_options(const cli::Arguments& arguments, TrainerOptions options) {
  read_length(arguments, options);
  options.batch_size = *arguments.integer("batch-size", 1, INT32_MAX);
  options.micro_batch = arguments.integer("micro-batch", 1, INT32_MAX).value_or(0);
  if (arguments.has("seed")) options.seed = static_cast<std::uint64_t>(*arguments.integer("seed", 0, INT64_MAX));
  read_update(arguments, options);
  read_speed(arguments, options);
  read_saving(arguments, options);
  read_validation(arguments, options);
  train::check_options(options);
  return options;
}

}  // namespace gputrain::app
