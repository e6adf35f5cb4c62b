#include <fnmatch.h>

#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/catalogue.h"
#include "gputrain/train/program/trainer_options.h"
#include "gputrain/train/settings.h"
#include "image_data_options.h"
#include "image_inference.h"
#include "task.h"

namespace gputrain::app {

namespace {

constexpr double kMaxHoldOut = 0.9;

void freeze(Network& network, const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) {
    bool matched = false;
    for (const auto& item : network.named_parameters()) {
      if (::fnmatch(pattern.c_str(), item.key().c_str(), 0) != 0 &&
          ::fnmatch((pattern + ".*").c_str(), item.key().c_str(), 0) != 0)
        continue;
      item.value().set_requires_grad(false);
      matched = true;
    }
    if (!matched)
      throw InputError(fmt::format("--freeze {} matches no parameter", pattern),
                       "the layers are " + core::join(network.named_children().keys(), ", "));
  }
}

/// Where no weights have a say.
ImageSetup setup_from_options(const cli::Arguments& arguments) {
  // With --weights the model may be left out, and all models take the same options.
  const std::string model = arguments.has("model") ? arguments.choice("model", network_names()) : "";
  return {model, read_image_options(arguments, model)};
}

void check_combination(const cli::Arguments& arguments, bool trains) {
  const auto require = [&](const char* name) {
    if (!arguments.has(name)) throw InputError(fmt::format("--{} is missing", name), "see `gputrain-train --help`");
  };
  if (!trains && !arguments.has("weights"))
    throw InputError("--evaluate and --predict need --weights", "name a run's directory, or a file of weights");
  if (!arguments.has("weights")) require("model");
  if (trains || (!arguments.has("predict") && !arguments.has("val-data"))) require("data");
  if (arguments.has("weights-key")) require("weights");
  if (arguments.has("csv") && (!arguments.has("predict") || arguments.flag("json")))
    throw InputError("--csv is for --predict, and does not go with --json", "leave it out, or correct the others");
  if (trains && arguments.number("hold-out", 0, 1) > kMaxHoldOut) {
    throw InputError(fmt::format("{} is '{}'", arguments.label("hold-out"), arguments.text("hold-out")),
                     fmt::format("give a number from 0 to {}; only --evaluate takes 1", kMaxHoldOut));
  }
}

double dropout_of(const cli::Arguments& arguments) { return *arguments.number("dropout", 0, 0.999); }
double smoothing_of(const cli::Arguments& arguments) { return *arguments.number("label-smoothing", 0, 1); }

class ImageClassification : public Task {
 public:
  cli::Usage usage() const override;
  TrainerOptions defaults() const override { return {.fused_cpu = true, .half_weights = true}; }
  void check(const cli::Arguments& arguments, const TrainerOptions& options) override;
  void warn_before_job(const cli::Arguments& arguments) const override;
  bool trains(const cli::Arguments& arguments) const override {
    return !arguments.flag("evaluate") && !arguments.has("predict");
  }
  int run(Group& group, const cli::Arguments& arguments, TrainerOptions options) override;

 private:
  static int fit(Group& group, const cli::Arguments& arguments, std::optional<ImageWeights> weights,
                 TrainerOptions options);

  /// The weights that --check has last read, and the options that named them. The runs of a sweep mostly share them.
  mutable std::optional<ImageWeights> checked_weights_;
  mutable std::pair<std::string, std::string> checked_as_;
  /// By name. They are only there for the names of their parameters, which no data changes.
  std::map<std::string, std::shared_ptr<Network>> samples_;
};

cli::Usage ImageClassification::usage() const {
  std::vector<cli::Option> options = {
      {"model", "NAME", core::join(network_names(), ", ") + " (default: the one that --weights is for)"}};
  std::ranges::copy(image_data_options(), std::back_inserter(options));
  options.insert(
      options.end(),
      {{"weights", "RUN|FILE",
        "start from these weights: a run's directory, safetensors, torch.save, or a name from `gputrain fetch`"},
       {"weights-key", "KEY", "which part of that file to load, where several fit, as in teacher"},
       {"freeze", "PATTERN", "do not train the parameters or layers with these names, as in layer1 or 'layer[12]'", "",
        true},
       {"label-smoothing", "X", "from 0 to 1", "0"},
       {"dropout", "X", "before the last layer", "0"},
       {"recompute", "", "activation checkpointing: less memory, more time"},
       {"evaluate", "",
        "do not train: print the loss, the accuracy of each class and the confusion matrix of --weights, on the "
        "validation images of --data, or on all of a test set"},
       {"predict", "FOLDER", "do not train: print the class that --weights gives each image there"},
       {"json", "", "print those two as JSON"},
       {"csv", "FILE", "write the predictions as a CSV table; - prints it"}});
  return {
      .command = "gputrain-train",
      .synopsis = "--model NAME --data PATH [OPTIONS]",
      .summary = "Train an image classifier, on one rank or on all that `gputrain run` or `gputrain submit` starts.",
      .options = options,
      .examples = {
          "gputrain-train --model cnn --data fashion-mnist --epochs 5",
          "gputrain run --gpus 2 -- gputrain-train --model resnet50 --weights resnet50 --data cifar10 --image-size 224 "
          "--lr 1e-4",
          "gputrain-train --weights runs/a --evaluate --data test-photos",
          "gputrain-train --weights runs/a --predict new-photos --csv predictions.csv"}};
}

void ImageClassification::check(const cli::Arguments& arguments, const TrainerOptions& options) {
  check_combination(arguments, trains(arguments));
  const std::string model = setup_from_options(arguments).model;
  dropout_of(arguments);
  smoothing_of(arguments);
  if (model.empty() || !trains(arguments) || (!arguments.has("freeze") && options.groups.empty())) return;
  if (!samples_.contains(model)) samples_[model] = make_network(model, {.height = 8, .width = 8, .classes = 2});
  for (const torch::Tensor& parameter : samples_[model]->parameters()) parameter.set_requires_grad(true);
  freeze(*samples_[model], arguments.all("freeze"));
  train::check_trained_parameters(options, *samples_[model]);
}

void ImageClassification::warn_before_job(const cli::Arguments& arguments) const {
  ImageSetup setup = setup_from_options(arguments);
  if (const std::string given = arguments.text("weights"); !given.empty()) {
    const Path path = datasets::resolve_name(given, datasets::CatalogueItem::Kind::weights, Environment::current());
    if (std::error_code unreadable; !std::filesystem::exists(path, unreadable)) {
      core::log_warning(fmt::format("--weights {} does not exist on this machine", given),
                        "correct it, unless it is on the compute nodes alone");
    } else if (ImageWeights::is_awaited(path)) {
      core::log_warning(fmt::format("the run {} has saved no weights so far", given),
                        "this job must start after it has");
    } else {
      const std::pair named_as(given, arguments.text("weights-key"));
      if (!checked_weights_ || checked_as_ != named_as) checked_weights_.emplace(arguments, Notices());
      checked_as_ = named_as;
      setup = checked_weights_->setup(arguments, trains(arguments));
    }
  }
  if (!trains(arguments)) setup.images.hold_out = 0;
  check_data(arguments, setup.images, trains(arguments), data_of_run(read_trainer_options(arguments, defaults())));
}

int ImageClassification::run(Group& group, const cli::Arguments& arguments, TrainerOptions options) {
  samples_.clear();
  std::optional<ImageWeights> weights;
  if (arguments.has("weights")) weights.emplace(arguments, Notices{group.rank() == 0});
  if (trains(arguments)) return fit(group, arguments, std::move(weights), std::move(options));
  (arguments.has("predict") ? predict : evaluate)(group, arguments, weights.value(), options);
  return kExitFinished;
}

int ImageClassification::fit(Group& group, const cli::Arguments& arguments, std::optional<ImageWeights> weights,
                             TrainerOptions options) {
  ImageSetup setup = weights ? weights->setup(arguments, true) : setup_from_options(arguments);
  auto& [model, images] = setup;
  options.settings = {{"model", model}};  // the name of a run under plain srun has it
  const double dropout = dropout_of(arguments), smoothing = smoothing_of(arguments);
  const ImageData data = open_earlier_images(arguments.text("data"), images, data_of_run(options));
  if (group.rank() == 0) report_data(data);
  torch::manual_seed(options.seed);
  const auto network =
      make_network(model, {data.channels, data.height, data.width, static_cast<int>(data.classes.size()), dropout,
                           arguments.flag("recompute")});
  std::string first_weights;
  if (weights) {
    weights->load_to_train(*network, data, images);
    weights.reset();
    first_weights = models::digest_of(*network, network->head());
  }
  freeze(*network, arguments.all("freeze"));
  options.settings = {{"model", model},
                      {"image-size", fmt::format("{}x{}", data.height, data.width)},
                      {"augment", data.augment},
                      {"normalize", images.normalize},
                      {"dropout", fmt::format("{}", dropout)},
                      {"label-smoothing", fmt::format("{}", smoothing)},
                      {"freeze", core::join(arguments.all("freeze"), " ")},
                      {"weights", first_weights}};

  Trainer trainer(
      group, network, [&](const Batch& batch) { return summed_loss(network->forward(batch[0]), batch[1], smoothing); },
      options);
  trainer.set_metrics([&](const Batch& batch) { return classifier_metrics(network->forward(batch[0]), batch[1]); });
  trainer.describe_weights(formats::to_metadata(describe_classifier(arguments, setup, data)));
  return trainer.fit(data.train, arguments.flag("no-eval") ? nullptr : data.validation).exit_code();
}

}  // namespace

std::unique_ptr<Task> image_classification() { return std::make_unique<ImageClassification>(); }

}  // namespace gputrain::app
