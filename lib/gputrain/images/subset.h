#pragma once

#include "gputrain/images/image_source.h"

namespace gputrain::images {

/// Decodes every image, and names and leaves out those that are corrupt.
std::shared_ptr<const ImageSource> without_corrupt(const std::shared_ptr<const ImageSource>& source);

/// The same images, where the label n becomes `labels[n]`.
std::shared_ptr<const ImageSource> relabelled(std::shared_ptr<const ImageSource> source,
                                              std::vector<std::int64_t> labels);

/// Moves `share` of the training images, and at least one, to validation. Each class gives its share.
void hold_out(Collection& collection, double share, std::uint64_t seed);

}  // namespace gputrain::images
