#pragma once

#include "gputrain/data/images.h"

namespace gputrain::data {

/// Opens images to evaluate on, as `validation`. Nothing is held out, `train` is null, and one class is enough. Data
/// with a validation split gives that split. Other data gives all its images, and `split` is then "none".
/// The labels count in the result's own `classes`, some of which may have no image. `known_classes` are the model's:
/// they help to tell class folders and label columns from others.
ImageData open_test_images(const std::filesystem::path& path, const ImageOptions& options,
                           const std::vector<std::string>& known_classes = {});

/// For each name, its index in `known_classes`, or -1. Names that look the same are the same.
std::vector<std::int64_t> match_classes(const std::vector<std::string>& names,
                                        const std::vector<std::string>& known_classes);

}  // namespace gputrain::data
