#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "gputrain/data/dataset.h"

namespace gputrain {

struct ImageOptions {
  /// The side of the square that the model sees. 0 keeps the size of an array format, and is 224 for image files.
  int size = 0;
  /// 3 repeats grey images. 0 keeps what an array format has, and is 3 for image files.
  int channels = 0;
  /// For training images: "none", "flip", "crop" (padded crop and flip), "resized-crop" (random resized
  /// crop and flip), or "auto", which suits the data.
  std::string augment = "auto";
  /// "unit" scales to 0..1; "imagenet" then applies ImageNet's mean and deviation.
  std::string normalize = "unit";
  /// The share held out for validation where the data has no split of its own, and the seed that picks it.
  double hold_out = 0.1;
  std::uint64_t seed = 0;
  /// Names a corrupt image and goes on, in place of stopping.
  bool skip_corrupt = false;
  /// If it is not 0, the model sees images of this width, and `size` is their height.
  int width = 0;
  /// Validation images in a place of their own, in any format. "none" passes over the data's own, and holds some out.
  std::filesystem::path val_data;
  /// Tables of file names and labels, in place of those that are found beside the images.
  std::filesystem::path labels;
  std::filesystem::path val_labels;
  /// A table's columns, by heading or by number from 1, where they are not plain to see.
  std::string file_column;
  std::string label_column;
  /// What the folders above an image mean, such as "SPLIT/CLASS" or "ANY/CLASS/images". Empty finds it out.
  std::string layout;
  /// Leaves the warnings about the data to the caller, in place of printing them.
  bool quiet = false;
};

/// A batch is float images (N, C, H, W, with channels-last strides) and int64 labels (N).
struct ImageData {
  std::shared_ptr<Dataset> train;
  /// Null if there is none and `hold_out` is 0.
  std::shared_ptr<Dataset> validation;
  int channels = 0;
  int height = 0;
  int width = 0;
  std::vector<std::string> classes;
  /// What "auto" came to.
  std::string augment;
  /// One line for the log, such as "IDX files, 60000 training and 10000 validation images".
  std::string description;
  /// Where the validation images come from: "own" (the data's split), "val-data", "hold-out" or "none".
  std::string split;
  /// More lines for the log: the layout, the splits, the classes with their counts, and the files passed over.
  std::string summary;
  /// What looks wrong, each with its remedy on a second line.
  std::vector<std::string> warnings;
};

/// Opens labelled images, in the format that `path` turns out to have; docs/data.md lists them.
/// A name that `gputrain fetch` knows stands for its copy, and "generated" is a built-in set.
ImageData open_images(const std::filesystem::path& path, const ImageOptions& options = {});

/// Images to predict for, prepared as validation images are. A batch is the images and their indices in `names`.
struct UnlabelledImages {
  std::shared_ptr<Dataset> images;
  std::vector<std::string> names;
};

UnlabelledImages open_unlabelled_images(const std::filesystem::path& folder, const ImageOptions& options = {});

}  // namespace gputrain
