// How gputrain 0.1.0 read folders. Its runs resume only if these rules give the same images in the same order.
#include <algorithm>

#include "gputrain/core/text.h"
#include "gputrain/images/folder_tree.h"
#include "gputrain/images/labelling.h"

namespace gputrain::images {

namespace {

/// Goes down through folders that only wrap others. Returns whether there were any.
bool leave_wrappers(Folders& folders) {
  constexpr int kMostDepth = 32;
  int depth = 0;
  for (; folders.size() == 1 && depth < kMostDepth; ++depth) {
    Folders inner = by_folder(folders.begin()->second);
    if (inner.empty()) break;
    folders = std::move(inner);
  }
  return depth > 0;
}

Folders inside_split(const Folders& folders, std::string_view split) {
  for (const auto& [name, members] : folders) {
    if (datasets::split_named(name) == split) return by_folder(members);
  }
  return {};
}

}  // namespace

Labelling label_as_first_release(const datasets::ImageList& list) {
  Folders train = by_folder(members_of(list));
  leave_wrappers(train);
  Folders validation;
  if (Folders inner = inside_split(train, "train"); !inner.empty()) {
    validation = inside_split(train, "val");
    if (validation.empty()) validation = inside_split(train, "test");
    train = std::move(inner);
    if (leave_wrappers(train)) leave_wrappers(validation);
  }
  const auto is_split = [](const auto& folder) { return !datasets::split_named(folder.first).empty(); };
  if (train.size() < 2 || std::ranges::all_of(train, is_split)) {
    throw InputError("gputrain 0.1.0 found no class folders in " + list.root.string(), "leave out --layout");
  }
  Labelling result{.classes = names_of(train), .notes = {.layout = "as gputrain 0.1.0 read it"}};
  for (const auto& [folders, images] : {std::pair(&train, &result.train), {&validation, &result.validation}}) {
    for (const auto& [name, members] : *folders) {
      const auto found = std::ranges::lower_bound(result.classes, name);
      if (!train.contains(name)) throw unknown_class(std::string(name), list.root, result.classes);
      for (const Member& member : members) images->push_back({member.index, found - result.classes.begin()});
    }
  }
  note_passed_over(list, "-", result);
  return result;
}

}  // namespace gputrain::images
