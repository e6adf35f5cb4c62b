#pragma once

#include "gputrain/images/image_source.h"
#include "gputrain/images/labelling.h"

namespace gputrain::images {

/// Warns of classes whose names say that they are none, such as "unlabeled", "?" and "cat - Copy".
void warn_of_unlikely_classes(const std::vector<std::string>& classes, Notes& notes);

/// Warns of files such as 1_mask.png beside 1.png, which count as images of the class.
void warn_of_masks(const datasets::ImageList& list, Labelling& labelling);

/// Looks at a few validation images, and warns if the training images of their class have them under the same name.
void warn_of_copies(const ImageSource& train, const ImageSource& validation, Notes& notes);

}  // namespace gputrain::images
