#include "image_weights.h"

#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/data/test_images.h"
#include "gputrain/datasets/catalogue.h"
#include "gputrain/models/weight_matching.h"
#include "gputrain/runs/checkpoints.h"
#include "image_data_options.h"
#include "image_thumbnails.h"

namespace gputrain::app {

namespace {

using Description = formats::ClassifierDescription;

bool is_present(const Path& path) {
  std::error_code unreadable;
  return std::filesystem::exists(path, unreadable);
}

bool is_run(const Path& folder) { return is_present(folder / "run.json"); }

/// Empty if the run has saved nothing.
Path weights_of_run(const Path& folder) {
  const runs::RunDirectory run(folder);
  for (const Path& file : {run.best_weights(), run.final_weights()}) {
    if (is_present(file)) return folder / file.filename();
  }
  const auto checkpoints = runs::list_checkpoints(run);
  return checkpoints.empty() ? Path() : folder / checkpoints.back().path.lexically_relative(run.path());
}

/// Only for a file that a run has written, and not for one that was put there.
std::optional<runs::RunDirectory> run_around(const Path& given) {
  const Path file = core::absolute_path(given);
  if (file.filename() != "model.safetensors" && file.filename() != "best.safetensors") return std::nullopt;
  Path folder = file.parent_path();
  if (folder.parent_path().filename() == "checkpoints") folder = folder.parent_path().parent_path();
  return is_run(folder) ? std::optional(runs::RunDirectory(folder)) : std::nullopt;
}

double crop_of(const std::string& augment, int height, int width) {
  return augment == "resized-crop" && height == width ? Description::kTrimmed : 1;
}

/// Such weights would give every image the first class.
void require_finite(const models::Match& match, const Path& file) {
  for (const auto& [name, tensor] : match.tensors) {
    if (!tensor.is_floating_point() || tensor.to(torch::kFloat32).isfinite().all().item<bool>()) continue;
    throw InputError(fmt::format("{} holds NaN or infinite values in {}", file.string(), name),
                     "use weights that were saved before the training diverged");
  }
}

/// The count in a fingerprint such as "180 images, 9f2c...".
double images_in(const std::string& fingerprint) {
  return core::parse_number(fingerprint.substr(0, fingerprint.find(' '))).value_or(0);
}

/// The first release kept these facts in run.json alone. Empty for the run of another program.
std::optional<Description> description_in(const runs::RunDirectory& run, double usual_share) {
  const Json settings = formats::object_field(run.description(), "settings");
  const auto setting = [&](const char* name) {
    return settings.contains(name) && settings[name].is_string() ? settings[name].get<std::string>() : "";
  };
  const auto sides = core::split(setting("image-size"), 'x');
  if (sides.size() != 2 || std::ranges::count(network_names(), setting("model")) == 0) return std::nullopt;
  const auto height = static_cast<int>(core::parse_integer(sides[0]).value_or(0));
  const auto width = static_cast<int>(core::parse_integer(sides[1]).value_or(0));
  const double held = images_in(setting("validation-data"));
  // It does not say whether the images were held out. If they were not, no hold-out gives the same fingerprint.
  return Description{.model = setting("model"),
                     .height = height,
                     .width = width,
                     .crop = crop_of(setting("augment"), height, width),
                     .normalize = setting("normalize"),
                     .split = {.kind = "hold-out",
                               .training_data = setting("data"),
                               .share = held > 0 ? held / (held + images_in(setting("data"))) : usual_share,
                               .seed = static_cast<std::uint64_t>(core::parse_integer(setting("seed")).value_or(0))}};
}

}  // namespace

void Notices::note(const std::string& text) const {
  if (is_on && !text.empty()) core::log_notice(text);
}

void Notices::warn(const std::string& text, const std::string& remedy) const {
  if (is_on) core::log_warning(text, remedy);
}

bool ImageWeights::is_awaited(const Path& given) { return is_run(given) && weights_of_run(given).empty(); }

ImageWeights::ImageWeights(const cli::Arguments& arguments, Notices notices)
    : notices_(notices),
      key_(arguments.text("weights-key")),
      file_(datasets::resolve_name(arguments.text("weights"), datasets::CatalogueItem::Kind::weights,
                                   Environment::current())) {
  if (is_awaited(file_)) {
    throw InputError(fmt::format("the run {} has saved no weights so far", file_.string()),
                     "`gputrain status` shows its state; if it has several fits, name a folder in its fits/");
  }
  const bool names_run = is_run(file_);
  if (names_run) file_ = weights_of_run(file_);
  if (is_present(file_ / "model.safetensors")) file_ /= "model.safetensors";
  stored_ = models::read_model_tensors(file_, !key_.empty());
  if (names_run) {
    const auto step = stored_.metadata.find("step");
    notices_.note("weights: " + file_.string() + (step == stored_.metadata.end() ? "" : ", from step " + step->second));
  }
  run_ = run_around(file_);
  description_ = formats::find_description(stored_.metadata, file_);
  if (!description_ && run_) description_ = description_in(*run_, *arguments.number("hold-out", 0, 1));
}

ImageSetup ImageWeights::setup(const cli::Arguments& arguments, bool trains) const {
  if (!arguments.has("model") && !description_) {
    throw InputError(fmt::format("--model is missing, and {} does not say which model it is for", file_.string()),
                     "add --model with one of " + core::join(network_names(), ", "));
  }
  const std::string model = arguments.has("model") ? arguments.choice("model", network_names()) : description_->model;
  ImageSetup setup{model, read_image_options(arguments, model)};
  if (!description_) return setup;
  if (model != description_->model) {
    throw InputError(fmt::format("{} does not fit the model: it is for {:.40}, and {} is {}", file_.string(),
                                 description_->model, arguments.label("model"), model),
                     "leave out --model");
  }
  adopt_transform(arguments, trains, setup);
  return setup;
}

void ImageWeights::adopt_transform(const cli::Arguments& arguments, bool trains, ImageSetup& setup) const {
  const Description& own = *description_;
  ImageOptions& images = setup.images;
  const auto trained_with = [&](const std::string& what, const std::string& now) {
    return fmt::format("{} was trained with {}, and this command has {}", file_.string(), what, now);
  };
  // A command that trains and names its model is complete by itself, and keeps the meaning that it has always had.
  const bool inherits = !trains || !arguments.has("model");
  if (inherits && arguments.text("normalize") == "auto") images.normalize = own.normalize;
  if (images.normalize != own.normalize) {
    const std::string difference = trained_with("--normalize " + own.normalize, images.normalize);
    if (!trains) throw InputError(difference, "leave out --normalize");
    notices_.warn(difference, fmt::format("give --normalize {}, unless you want the change", own.normalize));
  }
  if (!inherits) return;
  if (own.channels > 0) images.channels = own.channels;
  if (images.size == 0) {
    images.size = own.height;
    images.width = own.width;
  } else if (!trains && (images.size != own.height || images.size != own.width)) {
    const std::string difference = trained_with(fmt::format("images of {}x{}", own.width, own.height),
                                                fmt::format("--image-size {}", images.size));
    if (!own.model.starts_with("resnet")) throw InputError(difference, "leave out --image-size");
    notices_.warn(difference, "leave out --image-size, unless you want to test another size");
  }
  if (trains) return;
  const std::string asked = std::exchange(images.augment, own.crop < 1 ? "resized-crop" : "none");
  if (asked == "auto" || crop_of(asked, own.height, own.width) == own.crop) return;
  notices_.warn(
      trained_with(fmt::format("a centre crop of {}", own.crop), "--augment " + asked + ", which has another"),
      "leave out --augment, unless you want to test another crop");
  images.augment = asked;
}

void ImageWeights::load_to_train(Network& network, const ImageData& data, const ImageOptions& images) const {
  const std::string head = network.head();
  models::Match match = models::match_weights(stored_, network, file_, {.head = head, .key = key_});
  if (names_classes() && !match.head_is_new && description_->classes != data.classes) {
    const auto in_head = [&](const auto& entry) { return entry.first.starts_with(head + "."); };
    const std::vector<std::int64_t> rows = data::match_classes(data.classes, description_->classes);
    const auto stranger =
        std::ranges::find_if(rows, [&](std::int64_t row) { return row < 0 || row >= std::ssize(rows); });
    if (stranger != rows.end()) {
      std::erase_if(match.tensors, in_head);
      match.notices.push_back(fmt::format("replaced the head '{}', which is for other classes: it has no '{}'", head,
                                          data.classes[stranger - rows.begin()]));
    } else if (!std::ranges::is_sorted(rows)) {
      for (auto& entry : match.tensors) {
        if (in_head(entry)) entry.second = entry.second.index_select(0, torch::tensor(rows));
      }
      match.notices.push_back(fmt::format("put the outputs of the head '{}' into the order of the classes", head));
    }
  }
  require_finite(match, file_);
  notices_.note(models::apply_match(network, match, file_));

  if (!names_classes() || description_->split.kind != "hold-out" || data.split != "hold-out") return;
  const Description::Split& split = description_->split;
  if (description_->classes == data.classes && (split.seed != images.seed || split.share != images.hold_out)) {
    notices_.warn(fmt::format("the run of {} held out other images; if it had the same data, it has trained on this "
                              "run's validation images, and val_accuracy will be too high",
                              file_.string()),
                  fmt::format("to hold out the same images, give --seed {} --hold-out {}", split.seed, split.share));
  }
}

std::shared_ptr<Network> ImageWeights::load_to_use(const ImageSetup& setup,
                                                   const std::vector<std::string>& classes) const {
  const ImageOptions& images = setup.images;
  const auto network = make_network(
      setup.model,
      {images.channels, images.size, images.width > 0 ? images.width : images.size, static_cast<int>(classes.size())});
  const models::Match match = models::match_weights(stored_, *network, file_, {.head = network->head(), .key = key_});
  if (match.head_is_new) {
    throw InputError(fmt::format("{} does not fit the model: it has no head '{}' for {} classes", file_.string(),
                                 network->head(), classes.size()),
                     "give the --data with the classes that it was trained on, or fine-tune it on these first");
  }
  require_finite(match, file_);
  notices_.note(models::apply_match(*network, match, file_));
  if (!names_classes()) {
    notices_.warn(
        fmt::format("{} does not name its classes, so they are taken from --data, in their order", file_.string()),
        description_ ? "check that they are those of the training"
                     : "check that they, --image-size, --augment and --normalize are those of the training");
  }
  return network;
}

Description describe_classifier(const cli::Arguments& arguments, const ImageSetup& setup, const ImageData& data) {
  Description description{.model = setup.model,
                          .classes = data.classes,
                          .channels = data.channels,
                          .height = data.height,
                          .width = data.width,
                          .crop = crop_of(data.augment, data.height, data.width),
                          .normalize = setup.images.normalize,
                          .split = {.kind = data.split, .training_data = data.train->fingerprint()}};
  if (data.split != "hold-out") return description;
  Description::Split& split = description.split;
  split.share = setup.images.hold_out;
  split.seed = setup.images.seed;
  split.thumbnails = thumbnails_of(*data.validation);
  // With a hold-out, --val-data can only be "none", so no path is among these.
  for (const char* name : {"val-data", "file-column", "label-column"}) {
    if (arguments.has(name)) split.reading[name] = arguments.text(name);
  }
  if (!setup.images.layout.empty()) split.reading["layout"] = setup.images.layout;
  return description;
}

}  // namespace gputrain::app
