#include "image_data_options.h"

#include <set>

#include "../data/reading_options.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/data/test_images.h"
#include "gputrain/datasets/catalogue.h"
#include "gputrain/formats/archive.h"

namespace gputrain::app {

namespace {

/// Why a job may find data at `given` although none can be read here; empty if there is no such reason.
std::string reason_to_wait(const Path& given) {
  if (given.empty() || given == "generated" || given == "none") return "";
  const Path path = datasets::resolve_name(given, datasets::CatalogueItem::Kind::data, Environment::current());
  std::error_code unreadable;
  if (!std::filesystem::exists(path, unreadable)) return "does not exist on this machine";
  if (std::filesystem::is_directory(path) && std::filesystem::is_empty(path, unreadable)) {
    return "is empty on this machine";
  }
  return "";
}

}  // namespace

std::vector<cli::Option> image_data_options() {
  std::vector<cli::Option> options = {
      {"data", "PATH",
       "images in class folders or with a table of labels, tar shards, IDX, CIFAR, .npy or .npz files, a name from "
       "`gputrain fetch`, or `generated`"}};
  std::ranges::copy(reading_options(), std::back_inserter(options));
  options.insert(options.end(),
                 {{"image-size", "N",
                   "the side of the images that the model sees (default: the data's own, or 224 for image files)"},
                  {"augment", "NAME", "none, flip, crop or resized-crop; auto suits the data", "auto"},
                  {"normalize", "NAME", "unit or imagenet; auto is imagenet for the ResNets", "auto"},
                  {"skip-corrupt", "", "name a corrupt image and go on"}});
  return options;
}

ImageOptions read_image_options(const cli::Arguments& arguments, const std::string& model) {
  const bool is_resnet = model.starts_with("resnet");
  const std::string normalize = arguments.choice("normalize", {"auto", "unit", "imagenet"});
  ImageOptions options{.size = static_cast<int>(arguments.integer("image-size", 1, 8192).value_or(0)),
                       .channels = is_resnet ? 3 : 0,
                       .augment = arguments.choice("augment", {"auto", "none", "flip", "crop", "resized-crop"}),
                       .normalize = normalize != "auto" ? normalize
                                    : is_resnet         ? "imagenet"
                                                        : "unit",
                       .seed = static_cast<std::uint64_t>(*arguments.integer("seed", 0, INT64_MAX)),
                       .skip_corrupt = arguments.flag("skip-corrupt"),
                       .quiet = true};
  read_reading_options(arguments, options);
  return options;
}

void report_data(const ImageData& data) {
  core::log_notice("data: " + data.description + core::replace_all("\n" + data.summary, "\n", "\n  "));
  for (const std::string& warning : data.warnings) core::log_warning(core::replace_all(warning, "\n", "\n  "));
}

void check_data(const cli::Arguments& arguments, ImageOptions options, bool trains, const Fingerprints& earlier) {
  if (!arguments.has("data")) return;
  const Path path = arguments.text("data");
  // The runs of a sweep mostly share their data.
  static std::set<std::vector<std::string>> checked;
  std::vector<std::string> request = {path};
  for (const cli::Option& option : reading_options()) request.push_back(arguments.text(option.name));
  if (!checked.insert(request).second) return;

  for (const char* name : {"data", "val-data", "labels", "val-labels"}) {
    const std::string reason = reason_to_wait(arguments.text(name));
    if (reason.empty()) continue;
    core::log_warning(fmt::format("--{} {} {}", name, arguments.text(name), reason),
                      "correct it, unless it is on the compute nodes alone");
    return;
  }
  if (formats::is_archive(path) && path.extension() != ".tar") {
    core::log_warning(fmt::format("--data {} is compressed, so it was not checked", path.string()),
                      "unpack it, unless --stage does so in the job");
    return;
  }
  if (!trains) return report_data(data::open_test_images(path, options));
  report_data(open_earlier_images(path, options, earlier));
}

}  // namespace gputrain::app
