#include "gputrain/images/folder_layout.h"

#include <algorithm>
#include <fmt/format.h>

#include "gputrain/core/text.h"
#include "gputrain/images/folder_tree.h"
#include "gputrain/images/names.h"

namespace gputrain::images {

namespace {

constexpr int kMostWrappers = 32;

Level enter(const Level& level, std::string_view name, std::string_view meaning) {
  return {by_folder(level.folders.at(name)), fmt::format("{}{}/", level.path, name),
          fmt::format("{}{}/", level.pattern, meaning)};
}

std::int64_t count_known(const Folders& folders, const std::vector<std::string>& classes) {
  return std::ranges::count_if(match_names(names_of(folders), classes), [](std::int64_t label) { return label >= 0; });
}

/// Goes down through folders that only wrap others, as unpacked archives have, but not into one of `classes`.
Level unwrapped(Level level, const std::vector<std::string>& classes) {
  for (int depth = 0; level.folders.size() == 1 && depth < kMostWrappers; ++depth) {
    const std::string_view name = level.folders.begin()->first;
    if (count_known(level.folders, classes) > 0) break;
    Level inner = enter(level, name, level.pattern.find("SPLIT/") == std::string::npos ? name : "ANY");
    if (inner.folders.empty()) break;
    level = std::move(inner);
  }
  return level;
}

NamedSplit split_of(const Level& level) {
  NamedSplit split{.origin = level.path};
  for (const auto& [name, members] : level.folders) {
    std::vector<std::int64_t>& indices = split.classes[std::string(name)];
    for (const Member& member : members) indices.push_back(member.index);
  }
  return split;
}

bool is_usual_split(std::string_view name) { return !datasets::split_named(name).empty(); }

/// The folders that have this role in their name. Those with its usual name come first, and then the plain ones.
std::vector<std::string_view> folders_for(const Level& level, Role role) {
  std::vector<std::string_view> names;
  for (const auto& folder : level.folders) {
    if (split_name(folder.first).role == role) names.push_back(folder.first);
  }
  std::ranges::stable_sort(
      names, {}, [](std::string_view name) { return std::pair(!is_usual_split(name), !split_name(name).is_plain()); });
  return names;
}

/// The folders that may be the training split. One with images directly in it is a class, as CIFAR-100's "train" is.
std::vector<std::string_view> training_folders(const Level& level) {
  std::vector<std::string_view> names = folders_for(level, Role::train);
  std::erase_if(names, [&](std::string_view name) {
    if (by_folder(level.folders.at(name)).empty()) return true;
    const SplitName split = split_name(name);
    return !split.is_plain() && std::ranges::none_of(level.folders, [&](const auto& folder) {
      const SplitName other = split_name(folder.first);
      return other.role > Role::train && (other.is_plain() || other.subject == split.subject);
    });
  });
  if (names.size() > 1 &&
      (is_usual_split(names[0]) || (split_name(names[0]).is_plain() && !split_name(names[1]).is_plain()))) {
    names.resize(1);
  }
  return names;
}

/// Contests put their unlabelled images in one folder such as test/unknown, for the sake of ImageFolder.
bool is_placeholder(const Level& level) {
  if (level.folders.size() != 1) return false;
  const std::string_view name = level.folders.begin()->first;
  return is_container_name(name) || split_name(name).role != Role::none ||
         mentions(name, {"unknown", "unlabel", "all"});
}

void find_validation(const Level& top, const std::vector<std::string>& classes, FolderLayout& layout) {
  std::vector<std::string_view> names = folders_for(top, Role::val);
  std::ranges::copy(folders_for(top, Role::test), std::back_inserter(names));
  std::ranges::stable_partition(names, is_usual_split);
  for (const std::string_view name : names) {
    const Level level = unwrapped(enter(top, name, "SPLIT"), classes);
    const bool has_classes = count_known(level.folders, classes) > 0;
    if (has_classes || (is_usual_split(name) && !level.folders.empty() && !is_placeholder(level))) {
      layout.validation = split_of(level);
      return;
    }
    if (layout.unlabelled_split.empty() && split_name(name).role == Role::val) layout.unlabelled_split = level.path;
  }
}

/// With vehicles/train/{steam, diesel} beside vehicles/bus and vehicles/car, "train" may be a class after all.
std::optional<InputError> doubt_training_folder(const Level& top, const std::vector<std::string_view>& training,
                                                const Level& inside, const Path& root) {
  const std::string place = (root / top.path).string();
  if (training.size() > 1) {
    return InputError(
        fmt::format("{} has several training folders: {}", place, listed({training.begin(), training.end()})),
        fmt::format("name one, as in --data {}, and its validation images with --val-data; or give "
                    "--layout {} for all of them",
                    core::shell_quote((root / top.path / training[0]).string()),
                    core::shell_quote(inside.pattern + "CLASS")));
  }
  std::size_t others = 0;
  for (const std::string& name : names_of(top.folders)) {
    if (split_name(name).role > Role::train) return std::nullopt;
    if (name != training[0] && !is_container_name(name) && !is_annotation_name(name) &&
        !mentions(name, {"pred", "sample", "example", "extra", "unlabel"})) {
      ++others;
    }
  }
  if (others < 2) return std::nullopt;
  return InputError(
      fmt::format(
          "the folders in {} can be read in two ways:\n    1. the {} classes {}\n    2. the {} classes {} in {}", place,
          top.folders.size(), listed(names_of(top.folders)), inside.folders.size(), listed(names_of(inside.folders)),
          shown(training[0])),
      fmt::format("for 1, give --layout {}; for 2, give --layout {}", core::shell_quote(top.pattern + "CLASS"),
                  core::shell_quote(inside.pattern + "CLASS")));
}

}  // namespace

FolderLayout find_layout(const datasets::ImageList& list, const Reading& reading) {
  const Level top = unwrapped({by_folder(members_of(list))}, reading.known_classes);
  const auto is_known = [&](const Level& level) {
    return list.numbered || count_known(level.folders, reading.known_classes) == std::ssize(level.folders);
  };
  const auto training = !list.numbered && is_known(top) ? std::vector<std::string_view>() : training_folders(top);
  const Level level = training.empty() ? top : unwrapped(enter(top, training[0], "SPLIT"), reading.known_classes);

  FolderLayout layout{.pattern = level.pattern + "CLASS"};
  if (!training.empty()) layout.doubt = doubt_training_folder(top, training, level, list.root);
  if (!layout.doubt && level.folders.size() > 1 && !is_known(level)) layout.doubt = doubt_classes(level, list.root);
  const bool one_is_enough = list.numbered || (reading.is_test_set && (is_known(level) || !is_placeholder(level)));
  if (level.folders.size() < (one_is_enough ? 1U : 2U)) return layout;
  layout.train = split_of(level);
  const auto only_groups = [](const auto& folder) {
    const auto is_direct = [](const Member& member) { return member.rest.find('/') == std::string_view::npos; };
    return std::ranges::none_of(folder.second, is_direct) && by_folder(folder.second).size() > 1;
  };
  if (!is_known(level) && std::ranges::all_of(level.folders, only_groups))
    layout.inner_pattern = level.pattern + "ANY/CLASS";
  if (!training.empty()) find_validation(top, names_of(level.folders), layout);
  return layout;
}

FolderLayout apply_layout(const datasets::ImageList& list, const std::string& pattern) {
  std::vector<std::string> parts = core::split(pattern, '/');
  std::erase_if(parts, [](const std::string& part) { return part.empty() || part == "."; });
  if (std::ranges::count(parts, "CLASS") != 1 || std::ranges::count(parts, "SPLIT") > 1) {
    throw InputError(
        fmt::format("--layout is '{}'", shown(pattern)),
        "write CLASS once, with SPLIT, ANY or a folder's name for the other folders, as in SPLIT/ANY/CLASS");
  }
  std::map<Role, NamedSplit> splits;
  for (std::int64_t index = 0; index < std::ssize(list.images); ++index) {
    std::string_view rest = list.images[index].name;
    std::string_view name;
    Role role = Role::train;
    for (const std::string& part : parts) {
      const std::size_t slash = rest.find('/');
      const std::string_view folder = rest.substr(0, slash);
      const bool is_any = part == "CLASS" || part == "SPLIT" || part == "ANY";
      if (slash == std::string_view::npos || (!is_any && name_key(part) != name_key(folder))) {
        role = Role::none;
      } else if (part == "CLASS") {
        name = folder;
      } else if (part == "SPLIT") {
        role = split_name(folder).role;
      }
      if (role == Role::none) break;
      rest.remove_prefix(slash + 1);
    }
    if (role != Role::none) splits[role].classes[std::string(name)].push_back(index);
  }
  if (!splits.contains(Role::train)) {
    throw InputError(fmt::format("no training image in {} fits --layout {}", list.root.string(), shown(pattern)),
                     fmt::format("describe the folders of a file such as {}", shown(list.images[0].name)));
  }
  const bool has_val = splits.contains(Role::val);
  FolderLayout layout{splits[Role::train], splits[has_val ? Role::val : Role::test], core::join(parts, "/")};
  layout.train.origin = core::replace_all(layout.pattern, "SPLIT", "train");
  layout.validation.origin = core::replace_all(layout.pattern, "SPLIT", has_val ? "val" : "test");
  return layout;
}

}  // namespace gputrain::images
