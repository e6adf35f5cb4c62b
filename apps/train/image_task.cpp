#include <fnmatch.h>

#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/catalogue.h"
#include "gputrain/models/tensor_file.h"
#include "gputrain/train/settings.h"
#include "image_inference.h"
#include "task.h"

namespace gputrain::app {

namespace {

namespace functional = torch::nn::functional;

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

ImageOptions read_image_options(const cli::Arguments& arguments) {
  const bool is_resnet = arguments.choice("model", network_names()).starts_with("resnet");
  const std::string normalize = arguments.choice("normalize", {"auto", "unit", "imagenet"});
  return {.size = static_cast<int>(arguments.integer("image-size", 1, 8192).value_or(0)),
          .channels = is_resnet ? 3 : 0,
          .augment = arguments.choice("augment", {"auto", "none", "flip", "crop", "resized-crop"}),
          .normalize = normalize != "auto" ? normalize
                       : is_resnet         ? "imagenet"
                                           : "unit",
          .hold_out = *arguments.number("hold-out", 0, 0.9),
          .seed = static_cast<std::uint64_t>(*arguments.integer("seed", 0, INT64_MAX)),
          .skip_corrupt = arguments.flag("skip-corrupt")};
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
  /// By name. They are only there for the names of their parameters, which no data changes.
  std::map<std::string, std::shared_ptr<Network>> samples_;
};

cli::Usage ImageClassification::usage() const {
  return {
      .command = "gputrain-train",
      .synopsis = "--model NAME --data PATH [OPTIONS]",
      .summary = "Train an image classifier, on one rank or on all that `gputrain run` or `gputrain submit` starts.",
      .options =
          {{"model", "NAME", core::join(network_names(), ", ")},
           {"data", "PATH",
            "IDX, CIFAR or .npy files, folders of images, tar shards, a name from `gputrain fetch`, or `generated`"},
           {"weights", "FILE", "start from these weights: safetensors, torch.save, or a name from `gputrain fetch`"},
           {"freeze", "PATTERN", "do not train the parameters or layers with these names, as in layer1 or 'layer[12]'",
            "", true},
           {"label-smoothing", "X", "from 0 to 1", "0"},
           {"dropout", "X", "before the last layer", "0"},
           {"image-size", "N",
            "the side of the images that the model sees (default: the data's own, or 224 for image files)"},
           {"augment", "NAME", "none, flip, crop or resized-crop; auto suits the data", "auto"},
           {"normalize", "NAME", "unit or imagenet; auto is imagenet for the ResNets", "auto"},
           {"hold-out", "X", "the share to validate on, where the data has no split", "0.1"},
           {"skip-corrupt", "", "name a corrupt image and go on"},
           {"recompute", "", "activation checkpointing: less memory, more time"},
           {"evaluate", "", "do not train: print the loss and accuracy of --weights on the validation data"},
           {"predict", "FOLDER", "do not train: print the class that --weights gives each image there"},
           {"json", "", "print those two as JSON"}},
      .examples = {
          "gputrain-train --model cnn --data fashion-mnist --epochs 5",
          "gputrain run --gpus 2 -- gputrain-train --model resnet50 --weights resnet50 --data cifar10 --image-size 224 "
          "--lr 1e-4",
          "gputrain-train --model resnet18 --data photos --weights runs/a/best.safetensors --predict new-photos"}};
}

void ImageClassification::check(const cli::Arguments& arguments, const TrainerOptions& options) {
  for (const char* name : {"model", "data"}) {
    if (!arguments.has(name)) throw InputError(fmt::format("--{} is missing", name), "see `gputrain-train --help`");
  }
  if (!trains(arguments) && !arguments.has("weights"))
    throw InputError("--evaluate and --predict need --weights", "name a run's best.safetensors or model.safetensors");
  read_image_options(arguments);
  dropout_of(arguments);
  smoothing_of(arguments);
  if (!trains(arguments) || (!arguments.has("freeze") && options.groups.empty())) return;
  const std::string model = arguments.choice("model", network_names());
  if (!samples_.contains(model)) samples_[model] = make_network(model, {.height = 8, .width = 8, .classes = 2});
  for (const torch::Tensor& parameter : samples_[model]->parameters()) parameter.set_requires_grad(true);
  freeze(*samples_[model], arguments.all("freeze"));
  train::check_trained_parameters(options, *samples_[model]);
}

void ImageClassification::warn_before_job(const cli::Arguments& arguments) const {
  using Kind = datasets::CatalogueItem::Kind;
  for (const auto& [name, kind] : {std::pair("data", Kind::data), {"weights", Kind::weights}}) {
    const std::string given = arguments.text(name);
    if (given.empty() || given == "generated") continue;
    std::error_code unreadable;
    if (!std::filesystem::exists(datasets::resolve_name(given, kind, Environment::current()), unreadable)) {
      core::log_warning(fmt::format("--{} {} does not exist on this machine", name, given),
                        "correct it, unless it is on the compute nodes alone");
    }
  }
}

int ImageClassification::run(Group& group, const cli::Arguments& arguments, TrainerOptions options) {
  samples_.clear();
  const ImageOptions images = read_image_options(arguments);
  const std::string model = arguments.choice("model", network_names());
  const double dropout = dropout_of(arguments), smoothing = smoothing_of(arguments);
  const ImageData data = open_images(arguments.text("data"), images);
  if (group.rank() == 0) core::log_notice("data: " + data.description);
  torch::manual_seed(options.seed);
  const auto network =
      make_network(model, {data.channels, data.height, data.width, static_cast<int>(data.classes.size()), dropout,
                           arguments.flag("recompute")});
  std::string first_weights;
  if (arguments.has("weights")) {
    // A new head is for training; it would make nonsense of an evaluation.
    const std::string notice =
        load_weights(*network, arguments.text("weights"), !trains(arguments) ? "" : network->head());
    if (group.rank() == 0 && !notice.empty()) core::log_notice(notice);
    first_weights = models::digest_of(*network, network->head());
  }
  if (arguments.has("predict")) {
    predict(group, *network, arguments, data, images, options);
    return kExitFinished;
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

  const auto summed_loss = [](const torch::Tensor& logits, const torch::Tensor& labels, double label_smoothing) {
    const auto settings = functional::CrossEntropyFuncOptions().reduction(torch::kSum).label_smoothing(label_smoothing);
    return Loss(functional::cross_entropy(logits, labels, settings), static_cast<double>(labels.size(0)));
  };
  Trainer trainer(
      group, network, [&](const Batch& batch) { return summed_loss(network->forward(batch[0]), batch[1], smoothing); },
      options);
  trainer.set_metrics([&](const Batch& batch) {
    const torch::Tensor logits = network->forward(batch[0]);
    return std::map<std::string, Loss>{
        {"loss", summed_loss(logits, batch[1], 0)},
        {"accuracy", {(logits.argmax(1) == batch[1]).sum(), static_cast<double>(batch[1].size(0))}}};
  });
  if (!arguments.flag("evaluate"))
    return trainer.fit(data.train, arguments.flag("no-eval") ? nullptr : data.validation).exit_code();
  evaluate(group, trainer, data, arguments.flag("json"));
  return kExitFinished;
}

}  // namespace

std::unique_ptr<Task> image_classification() { return std::make_unique<ImageClassification>(); }

}  // namespace gputrain::app
