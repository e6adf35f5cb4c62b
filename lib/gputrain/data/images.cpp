#include "gputrain/data/images.h"

#include <fmt/format.h>
#include <map>

#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/data/image_dataset.h"
#include "gputrain/data/test_images.h"
#include "gputrain/images/collection.h"
#include "gputrain/images/formats.h"
#include "gputrain/images/names.h"
#include "gputrain/images/pixel_check.h"
#include "gputrain/images/subset.h"

namespace gputrain {

namespace {

constexpr int kPhotoSide = 224;
constexpr int kSmallestPhotoSide = 128;
constexpr int kMaxInputSide = 8192;
/// More would bury the rest of the log.
constexpr std::size_t kNamedClasses = 40;

const std::map<std::string, data::Augment> kAugments = {{"none", data::Augment::none},
                                                        {"flip", data::Augment::flip},
                                                        {"crop", data::Augment::crop},
                                                        {"resized-crop", data::Augment::resized_crop}};

void check(const ImageOptions& options) {
  const auto require = [](bool holds, std::string_view setting, const auto& value, const std::string& remedy) {
    if (!holds) throw InputError(fmt::format("{} cannot be '{}'", setting, value), remedy);
  };
  require(options.size >= 0 && options.size <= kMaxInputSide, "the image size", options.size,
          fmt::format("give up to {}", kMaxInputSide));
  require(options.width >= 0 && options.width <= kMaxInputSide, "the image width", options.width,
          fmt::format("give up to {}", kMaxInputSide));
  require(options.channels == 0 || options.channels == 1 || options.channels == 3, "the number of channels",
          options.channels, "give 1 or 3");
  require(options.augment == "auto" || kAugments.contains(options.augment), "the augmentation", options.augment,
          "give auto, none, flip, crop or resized-crop");
  require(options.normalize == "unit" || options.normalize == "imagenet", "the normalisation", options.normalize,
          "give unit or imagenet");
  require(options.hold_out >= 0 && options.hold_out <= 1, "the share to hold out", options.hold_out,
          "give at least 0 and less than 1");
}

std::string augment_for(const images::Collection& collection, const ImageOptions& options) {
  if (options.augment != "auto") return options.augment;
  if (collection.width > 0) return collection.augment;
  return options.size == 0 || options.size >= kSmallestPhotoSide ? "resized-crop" : "none";
}

/// The transform for validation; training adds its augmentation.
data::Transform transform_for(const images::Collection& collection, const ImageOptions& options) {
  const auto first_set = [](int asked, int stored, int usual) {
    return asked > 0 ? asked : stored > 0 ? stored : usual;
  };
  data::Transform transform{
      .channels = first_set(options.channels, collection.channels, 3),
      .height = first_set(options.size, collection.height, kPhotoSide),
      .width = first_set(options.width > 0 ? options.width : options.size, collection.width, kPhotoSide),
      .imagenet = options.normalize == "imagenet"};
  transform.trim = augment_for(collection, options) == "resized-crop" && transform.height == transform.width;
  return transform;
}

images::Reading reading_of(const ImageOptions& options) {
  return {options.val_data, options.labels,   options.val_labels, options.file_column, options.label_column,
          options.layout,   options.hold_out, options.seed,       options.skip_corrupt};
}

void log_warnings(const images::Notes& notes) {
  for (const std::string& warning : notes.warnings) core::log_warning(core::replace_all(warning, "\n", "\n  "));
}

ImageData prepare(images::Collection collection, const ImageOptions& options) {
  // Training can take another image in place of a corrupt one, but evaluation must count each once.
  if (options.skip_corrupt && collection.validation) collection.validation = without_corrupt(collection.validation);
  if (!options.quiet) log_warnings(collection.notes);

  data::Transform transform = transform_for(collection, options);
  ImageData result{.channels = transform.channels,
                   .height = transform.height,
                   .width = transform.width,
                   .classes = collection.classes,
                   .augment = augment_for(collection, options),
                   .description = headline(collection),
                   .split = collection.split,
                   .summary = summary(collection, kNamedClasses),
                   .warnings = collection.notes.warnings};
  if (collection.validation) {
    result.validation = data::make_image_dataset(collection.validation, transform, collection.validation_is_array);
  }
  if (!collection.train) return result;
  transform.augment = kAugments.at(result.augment);
  transform.trim = false;
  result.train = data::make_image_dataset(collection.train, transform, /*is_array=*/collection.width > 0,
                                          options.skip_corrupt ? data::OnCorrupt::take_next : data::OnCorrupt::stop);
  return result;
}

}  // namespace

ImageData open_images(const std::filesystem::path& path, const ImageOptions& options) {
  check(options);
  return prepare(images::open_collection(path, reading_of(options)), options);
}

ImageData data::open_test_images(const Path& path, const ImageOptions& options,
                                 const std::vector<std::string>& known_classes) {
  check(options);
  images::Reading reading = reading_of(options);
  reading.is_test_set = true;
  reading.known_classes = known_classes;
  return prepare(images::open_collection(path, reading), options);
}

std::vector<std::int64_t> data::match_classes(const std::vector<std::string>& names,
                                              const std::vector<std::string>& known_classes) {
  return images::match_names(names, known_classes);
}

UnlabelledImages open_unlabelled_images(const std::filesystem::path& folder, const ImageOptions& options) {
  check(options);
  datasets::ImageList list = datasets::list_images(folder);
  UnlabelledImages result;
  for (const datasets::ImageFile& image : list.images) result.names.push_back(image.name);
  const auto source = images::read_unlabelled_files(std::move(list));
  images::Notes notes;
  check_pixels(*source, "images", notes);
  log_warnings(notes);
  result.images = data::make_image_dataset(options.skip_corrupt ? without_corrupt(source) : source,
                                           transform_for({}, options), /*is_array=*/false);
  return result;
}

}  // namespace gputrain
