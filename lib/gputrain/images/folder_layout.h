#pragma once

#include <map>
#include <optional>

#include "gputrain/core/error.h"
#include "gputrain/datasets/image_list.h"
#include "gputrain/images/reading.h"

namespace gputrain::images {

/// The images of one split, as indices in the list, by the name of their class.
struct NamedSplit {
  std::map<std::string, std::vector<std::int64_t>> classes;
  /// Its folder or table.
  std::string origin;
};

/// What the names of the folders alone say.
struct FolderLayout {
  NamedSplit train;
  NamedSplit validation;
  /// As --layout takes it.
  std::string pattern;
  /// A validation folder whose images are in no class folders.
  std::string unlabelled_split;
  /// The pattern for the folders inside the class folders, if those hold nothing but several folders each.
  std::string inner_pattern;
  /// Set if the folders can be read in two ways. It gives both.
  std::optional<InputError> doubt;
};

/// `train` has no classes if there are no class folders.
FolderLayout find_layout(const datasets::ImageList& list, const Reading& reading);

/// The layout that the user has given.
FolderLayout apply_layout(const datasets::ImageList& list, const std::string& pattern);

}  // namespace gputrain::images
