#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "gputrain/images/raster.h"
#include "gputrain/images/reading.h"

namespace gputrain::images {

/// Stored images with their labels. Several threads read at once.
class ImageSource {
 public:
  virtual ~ImageSource() = default;

  virtual std::int64_t size() const = 0;
  virtual std::int64_t label(std::int64_t index) const = 0;
  /// The result lasts until `workspace` is used again. A corrupt image is an InputError that names it.
  virtual Cutout read(std::int64_t index, const ChooseWindow& choose, Workspace& workspace) const = 0;
  virtual std::string fingerprint() const = 0;
  /// Whether it is a JPEG file, whose pixels can only be ordinary bytes.
  virtual bool is_photograph(std::int64_t /*index*/) const { return false; }
  /// Without its folders. Empty for an image in an array.
  virtual std::string_view file_name(std::int64_t /*index*/) const { return {}; }
};

/// What the reader of a format found.
struct Collection {
  std::string format;
  std::shared_ptr<const ImageSource> train;
  /// Null where the data has no split of its own.
  std::shared_ptr<const ImageSource> validation;
  std::vector<std::string> classes;
  /// The shape that all images have; 0 for image files, which may differ.
  int channels = 0;
  int height = 0;
  int width = 0;
  /// The augmentation that suits an array format.
  std::string augment = "none";
  /// All validation images have one shape and type, which need not be that of the training images.
  bool validation_is_array = false;
  /// A table gives the labels.
  bool has_table = false;
  /// As in `ImageData`.
  std::string split;
  Notes notes;
};

}  // namespace gputrain::images
