#pragma once

#include <set>
#include <span>

#include "gputrain/datasets/image_list.h"
#include "gputrain/images/names.h"

namespace gputrain::images {

/// Finds the image that a cell of a table names: by its path, which may be another machine's, by its file name, or by
/// that name without the extension.
class ImageFinder {
 public:
  explicit ImageFinder(const datasets::ImageList& list);

  const datasets::ImageList& list() const { return list_; }
  /// The split whose folder the image is in.
  Role role_of(std::int64_t image) const { return roles_[image]; }

  bool knows(std::string_view cell) const { return !candidates(plain_path(cell)).empty(); }
  /// The images that fit best, for a table in `folder` whose row is about the split `role`.
  std::vector<std::int64_t> find(std::string_view cell, std::string_view folder, Role role) const;

 private:
  /// The hash of a name, and an image that has it.
  using Index = std::vector<std::pair<std::size_t, std::int64_t>>;

  static std::string plain_path(std::string_view cell);
  std::span<const Index::value_type> candidates(const std::string& path) const;

  const datasets::ImageList& list_;
  Index by_name_;
  Index by_folder_and_name_;
  std::vector<Role> roles_;
  std::set<Role> all_roles_;
  std::set<std::string> all_folders_;
};

}  // namespace gputrain::images
