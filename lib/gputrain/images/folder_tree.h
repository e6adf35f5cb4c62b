#pragma once

#include <map>
#include <optional>

#include "gputrain/core/error.h"
#include "gputrain/datasets/image_list.h"

namespace gputrain::images {

/// An image, with the part of its name that is still to be explained.
struct Member {
  std::int64_t index = 0;
  std::string_view rest;
};

using Members = std::vector<Member>;
using Folders = std::map<std::string_view, Members>;

inline Members members_of(const datasets::ImageList& list) {
  Members all;
  for (const datasets::ImageFile& image : list.images) all.push_back({std::ssize(all), image.name});
  return all;
}

/// Images that are in no folder are left out.
inline Folders by_folder(const Members& members) {
  Folders folders;
  for (const auto& [index, rest] : members) {
    const std::size_t slash = rest.find('/');
    if (slash != std::string_view::npos) folders[rest.substr(0, slash)].push_back({index, rest.substr(slash + 1)});
  }
  return folders;
}

inline std::vector<std::string> names_of(const Folders& folders) {
  std::vector<std::string> names;
  for (const auto& folder : folders) names.emplace_back(folder.first);
  return names;
}

/// The folders in one folder.
struct Level {
  Folders folders;
  /// That folder, from the data's own on and with a final slash, and the same as --layout writes it.
  std::string path;
  std::string pattern;
};

/// The refusal, with both readings, if the folders of `level` may well be something else than classes.
std::optional<InputError> doubt_classes(const Level& level, const Path& root);

}  // namespace gputrain::images
