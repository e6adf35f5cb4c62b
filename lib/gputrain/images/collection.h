#pragma once

#include "gputrain/images/image_source.h"

namespace gputrain::images {

/// Opens the data with its validation split: its own, the one that `reading` names, or a hold-out. A test set without
/// a split has all its images in `validation`. A test set never has `train`.
Collection open_collection(const Path& path, const Reading& reading);

/// How many images of `source`, which may be null, each class has.
std::vector<std::int64_t> class_counts(const ImageSource* source, std::size_t classes);

/// Such as "IDX files, 60000 training and 10000 validation images".
std::string headline(const Collection& collection);

/// A line each for the layout, the splits, the classes and what was passed over. Names at most `most_classes`.
std::string summary(const Collection& collection, std::size_t most_classes);

}  // namespace gputrain::images
