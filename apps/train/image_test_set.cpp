#include "image_test_set.h"

#include "earlier_data.h"
#include "gputrain/core/text.h"
#include "gputrain/data/test_images.h"

namespace gputrain::app {

namespace {

using Split = formats::ClassifierDescription::Split;

/// Empty unless holding out as the run did leaves the very images that it trained on.
std::optional<ImageData> hold_out_again(const Path& path, ImageOptions images, const Split& split) {
  images.hold_out = split.share;
  images.seed = split.seed;
  const auto restore = [&](const char* name, auto& option) {
    if (option.empty() && split.reading.contains(name)) option = split.reading.at(name);
  };
  restore("val-data", images.val_data);
  restore("layout", images.layout);
  restore("file-column", images.file_column);
  restore("label-column", images.label_column);
  try {
    ImageData data = open_earlier_images(path, images, {split.training_data});
    if (data.split == "hold-out" && data.train->fingerprint() == split.training_data) return data;
  } catch (const InputError&) {
    return std::nullopt;  // a test set need not be fit to train on, and any other fault shows when it is opened as one
  }
  return std::nullopt;
}

bool is_named_as_test_set(const Path& path) {
  const std::string name = core::lower_case(core::absolute_path(path).filename().string());
  return std::ranges::count(core::split("test testing test_set testset val valid validation", ' '), name) > 0;
}

/// Nothing says how these weights were validated, so the options have to, as they do for a run.
ImageData hold_out_by_options(const Path& path, const ImageOptions& images, const ImageWeights& weights,
                              Notices notices) {
  ImageData data = open_images(path, images);
  if (data.split != "hold-out") return data;
  notices.warn(fmt::format("{} does not say which images it was trained on; this scores those that --seed {} and "
                           "--hold-out {} pick",
                           weights.file().string(), images.seed, images.hold_out),
               "give the same two as in the training, or --hold-out 1 to score all of a test set");
  return data;
}

}  // namespace

TestSet open_test_set(const cli::Arguments& arguments, const ImageWeights& weights, const ImageOptions& images,
                      Notices notices) {
  const Path path = arguments.text(arguments.has("data") ? "data" : "val-data");
  const auto& description = weights.description();
  const bool wants_all = images.hold_out == 0 || images.hold_out == 1;
  const bool has_val_data = !images.val_data.empty() && images.val_data != "none";
  if (!wants_all && !has_val_data) {
    if (!description && !is_named_as_test_set(path)) return {hold_out_by_options(path, images, weights, notices)};
    if (auto same = description && description->split.kind == "hold-out"
                        ? hold_out_again(path, images, description->split)
                        : std::nullopt) {
      notices.note(fmt::format("this is the run's own data, so the {} that it held out with --seed {} are scored",
                               core::counted(same->validation->size(), "image"), description->split.seed));
      return {*same};
    }
  }
  ImageOptions options = images;
  options.hold_out = 0;
  if (!arguments.has("data")) options.val_data.clear();
  TestSet test{data::open_test_images(path, options, description ? description->classes : std::vector<std::string>())};
  if (!description) return test;
  if (test.data.validation->fingerprint() == description->split.training_data) {
    notices.warn("these are the very images that the weights were trained on, so the accuracy is too high",
                 "to judge the model, give its validation images or a test set");
  } else if (test.data.split == "none") {
    test.may_be_training_data = description->split.kind == "hold-out";
    if (!wants_all) notices.note("this is not the data as the run had it, so all of it is scored as a test set");
  }
  return test;
}

}  // namespace gputrain::app
