#pragma once

#include <optional>

#include "gputrain/datasets/image_list.h"
#include "gputrain/images/image_source.h"

namespace gputrain::images {

/// Opens a path, a name in the catalogue or "generated", in the format that it turns out to have.
Collection open_format(const Path& given, const Reading& reading);

// Each of these gives nothing if `path` shows no sign of its format, and throws if it does but is not whole.

/// With `usual_names_only`, as beside images, a file whose name has more to it than the usual one does not count.
std::optional<Collection> read_idx(const Path& path, const Reading& reading, bool usual_names_only);
std::optional<Collection> read_numpy(const Path& path, const Reading& reading, bool usual_names_only);
std::optional<Collection> read_cifar(const Path& folder);

Collection read_image_files(datasets::ImageList list, const Reading& reading);
/// An image's label is its index in the list.
std::shared_ptr<const ImageSource> read_unlabelled_files(datasets::ImageList list);

/// Ten classes of noisy strokes that need no files.
Collection generated_images();

}  // namespace gputrain::images
