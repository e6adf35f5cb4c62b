#include "gputrain/images/array_source.h"

#include <cstring>
#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/datasets/image_list.h"
#include "gputrain/formats/checksum.h"

namespace gputrain::images {

namespace {

constexpr std::int64_t kFingerprintedValues = std::int64_t{64} << 20;

class ArraySource : public ImageSource {
 public:
  explicit ArraySource(ImageArray array) : array_(std::move(array)) {}

  std::int64_t size() const override { return std::ssize(array_.labels); }
  std::int64_t label(std::int64_t index) const override { return array_.labels[index]; }

  Cutout read(std::int64_t index, const ChooseWindow& choose, Workspace& workspace) const override {
    const Raster raster = raster_of(index, workspace);
    return {raster, choose(raster.width, raster.height)};
  }

  std::string fingerprint() const override {
    formats::Checksum checksum;
    checksum.add(fmt::format("{}x{}x{}", array_.channels, array_.height, array_.width));
    checksum.add({reinterpret_cast<const char*>(array_.labels.data()), array_.labels.size() * sizeof(std::int64_t)});
    Workspace workspace;
    for (std::int64_t index = 0; index < size(); index += 1 + size() * values() / kFingerprintedValues) {
      const Raster raster = raster_of(index, workspace);
      checksum.add({static_cast<const char*>(raster.pixels), values() * (raster.floats ? sizeof(float) : 1)});
    }
    return checksum.hex();
  }

 private:
  std::int64_t values() const { return array_.channels * array_.height * array_.width; }

  template <typename Stored, typename Value>
  const Value* gather(const char* image, std::vector<Value>& into) const {
    into.resize(values());
    Value* to = into.data();
    const auto [next_image, row, pixel, channel] = array_.stride;
    const std::int64_t channels = array_.channels;
    const std::int64_t width = array_.width;
    for (std::int64_t y = 0; y < array_.height; ++y, to += width * channels) {
      for (std::int64_t c = 0; c < channels; ++c) {
        for (std::int64_t x = 0; x < width; ++x) {
          Stored value;
          std::memcpy(&value, image + y * row + x * pixel + c * channel, sizeof value);
          to[x * channels + c] = static_cast<Value>(value);
        }
      }
    }
    return into.data();
  }

  Raster raster_of(std::int64_t index, Workspace& workspace) const {
    auto block = array_.blocks.begin();
    for (; index >= block->count; ++block) index -= block->count;
    const char* image = block->first + index * array_.stride.image;
    Raster raster{image, static_cast<int>(array_.width), static_cast<int>(array_.height),
                  static_cast<int>(array_.channels), array_.element != ImageArray::Element::byte};
    if (array_.element == ImageArray::Element::float32) {
      raster.pixels = gather<float>(image, workspace.floats);
    } else if (array_.element == ImageArray::Element::float64) {
      raster.pixels = gather<double>(image, workspace.floats);
    } else if (array_.stride.pixel != array_.channels || array_.stride.row != array_.width * array_.channels) {
      raster.pixels = gather<std::uint8_t>(image, workspace.bytes);
    }
    return raster;
  }

  ImageArray array_;
};

/// Returns the number of classes that the labels call for.
std::int64_t check(const ImageArray& array, std::int64_t most_classes) {
  if (!is_sane_size(array.width, array.height) || (array.channels != 1 && array.channels != 3)) {
    throw InputError(
        fmt::format("{} holds images of {}x{} with {} channels", array.name, array.width, array.height, array.channels),
        fmt::format("images have 1 or 3 channels, sides up to {} and up to {} pixels", kMaxSide, kMaxPixels));
  }
  std::int64_t count = 0;
  for (const ImageArray::Block& block : array.blocks) count += block.count;
  if (count == 0 || count != std::ssize(array.labels)) {
    throw InputError(fmt::format("{} holds {} images, with {} labels", array.name, count, array.labels.size()),
                     "give at least one image, and one label for each");
  }
  const auto [least, most] = std::ranges::minmax(array.labels);
  if (least < 0 || most >= most_classes) {
    throw InputError(fmt::format("an image of {} has the label {}", array.name, least < 0 ? least : most),
                     fmt::format("labels go from 0 to {} at most", most_classes - 1));
  }
  return most + 1;
}

}  // namespace

Collection collect_arrays(std::string format, ImageArray train, std::optional<ImageArray> validation,
                          std::vector<std::string> classes) {
  const std::int64_t most_classes = classes.empty() ? datasets::kMaxClasses : std::ssize(classes);
  std::int64_t count = check(train, most_classes);
  Collection collection{.format = std::move(format),
                        .classes = std::move(classes),
                        .channels = static_cast<int>(train.channels),
                        .height = static_cast<int>(train.height),
                        .width = static_cast<int>(train.width),
                        .validation_is_array = true};
  const auto file_name = [](const ImageArray& array) { return Path(array.name).filename().string(); };
  collection.notes = {.layout = fmt::format("arrays of {}x{} {} images", train.width, train.height,
                                            train.channels == 1 ? "grey" : "colour"),
                      .train = file_name(train),
                      .validation = validation ? file_name(*validation) : ""};
  if (validation) {
    count = std::max(count, check(*validation, most_classes));
    if (validation->channels != train.channels || validation->height != train.height ||
        validation->width != train.width) {
      throw InputError(fmt::format("the images of {} and {} differ in shape", train.name, validation->name),
                       "store both in one shape");
    }
    collection.validation = std::make_shared<ArraySource>(std::move(*validation));
  }
  collection.train = std::make_shared<ArraySource>(std::move(train));
  while (std::ssize(collection.classes) < count) {
    collection.classes.push_back(std::to_string(collection.classes.size()));
  }
  return collection;
}

}  // namespace gputrain::images
