#include <algorithm>
#include <fmt/format.h>
#include <map>
#include <set>

#include "gputrain/core/text.h"
#include "gputrain/images/labelling.h"
#include "gputrain/images/names.h"

namespace gputrain::images {

namespace {

constexpr std::size_t kMostPlaces = 8;

std::string extension_of(std::string_view name) {
  const std::string_view base = base_name(name);
  const std::size_t dot = base.rfind('.');
  return dot == std::string_view::npos ? "" : core::lower_case(base.substr(dot));
}

bool is_unread_label_format(std::string_view name) {
  return is_among(extension_of(name), {".json", ".jsonl", ".xml", ".mat", ".xlsx", ".xls", ".ods", ".parquet", ".h5",
                                       ".hdf5", ".pkl", ".pickle", ".npy", ".npz", ".yaml", ".yml"});
}

/// Files of one kind in one place.
struct Heap {
  std::int64_t count = 0;
  std::string_view first;

  void add(std::string_view name) { first = count++ == 0 ? name : first; }
};

/// "cat.0.jpg and dog.0.jpg", if the file names start with a few words that may be classes.
std::string labels_in_names(const datasets::ImageList& list) {
  std::map<std::string_view, Heap> by_start;
  for (const datasets::ImageFile& image : list.images) {
    const std::string_view stem = image_stem(base_name(image.name));
    const std::string_view start = stem.substr(0, stem.find_first_of("0123456789"));
    if (start.size() > 2 && split_name(start).role == Role::none && !is_container_name(start))
      by_start[start].add(base_name(image.name));
  }
  std::erase_if(by_start, [](const auto& entry) { return entry.second.count < 2; });
  if (by_start.size() < 2) return "";
  return fmt::format("{} and {}", shown(by_start.begin()->second.first), shown(by_start.rbegin()->second.first));
}

}  // namespace

void note_passed_over(const datasets::ImageList& list, const std::string& class_parent, Labelling& labelling) {
  std::vector<bool> is_used(list.images.size());
  std::set<std::string_view> used_folders = {""};
  for (const auto* images : {&labelling.train, &labelling.validation}) {
    for (const LabelledImage& image : *images) {
      is_used[image.index] = true;
      std::string_view folder = folder_name(list.images[image.index].name);
      while (used_folders.insert(folder).second) folder = folder_name(folder.substr(0, folder.size() - 1));
    }
  }
  // The highest folder above a file of which nothing is used, or else the file's own.
  const auto place_of = [&](std::string_view name) {
    for (std::size_t slash = name.find('/'); slash != std::string_view::npos; slash = name.find('/', slash + 1)) {
      if (!used_folders.contains(name.substr(0, slash + 1))) return name.substr(0, slash + 1);
    }
    return folder_name(name);
  };
  Notes& notes = labelling.notes;
  std::map<std::string_view, Heap> images;
  for (std::size_t index = 0; index < list.images.size(); ++index) {
    if (!is_used[index]) images[place_of(list.images[index].name)].add(list.images[index].name);
  }
  Heap elsewhere;
  for (const auto& [place, heap] : images) {
    if (notes.passed_over.size() == kMostPlaces) {
      elsewhere.count += heap.count;
    } else if (used_folders.contains(place)) {
      notes.passed_over.push_back(
          fmt::format("{} without a label, such as {}", core::counted(heap.count, "image"), shown(heap.first)));
    } else {
      notes.passed_over.push_back(fmt::format("{} in {}", core::counted(heap.count, "image"), shown(place)));
    }
  }
  if (elsewhere.count > 0) notes.passed_over.push_back(core::counted(elsewhere.count, "image") + " in other folders");

  std::map<std::string, Heap> kinds;
  std::map<std::string_view, Heap> lost_classes;
  std::vector<std::string> label_files;
  for (const std::string& name : list.others) {
    if (std::ranges::count(labelling.tables, name) > 0) continue;
    kinds[extension_of(name)].add(name);
    const std::string_view place = place_of(name);
    if (!used_folders.contains(place) && folder_name(place.substr(0, place.size() - 1)) == class_parent)
      lost_classes[place].add(name);
    if (labelling.tables.empty() && class_parent.starts_with(folder_name(name)) && is_unread_label_format(name) &&
        mentions(base_name(name), {"label", "annotation", "truth"})) {
      label_files.push_back(name);
    }
  }
  std::vector<std::string> others;
  others.reserve(kinds.size());
  for (const auto& [extension, heap] : kinds) {
    others.push_back(heap.count == 1 ? std::string(heap.first)
                                     : fmt::format("{} with {} like it", heap.first, heap.count - 1));
  }
  if (!others.empty()) notes.passed_over.push_back("files that are no images: " + listed(others, kMostPlaces));
  if (list.litter > 0) notes.passed_over.push_back(core::counted(list.litter, "hidden or system file"));

  std::erase_if(lost_classes, [&](const auto& entry) {
    return mentions(entry.first.substr(class_parent.size()),
                    {"annot", "label", "meta", "doc", "runs", "script", "code"});
  });
  if (!lost_classes.empty()) {
    std::vector<std::string> names;
    names.reserve(lost_classes.size());
    for (const auto& entry : lost_classes) names.emplace_back(entry.first);
    notes.warn(fmt::format("there is no class for {}: files such as {} are no images that gputrain reads",
                           listed(names), shown(lost_classes.begin()->second.first)),
               "convert them to PNG or JPEG if they are a class");
  }
  if (!label_files.empty()) {
    notes.warn(
        fmt::format("the folders give the classes, and {} is not read", shown(label_files[0])),
        "if it holds other labels, save them as a CSV file of file names and labels, and give that with --labels");
  }
}

NoLabels missing_labels(const datasets::ImageList& list, const Reading& reading) {
  std::string text = fmt::format("the images in {} are not in two or more class folders, and no table labels them",
                                 list.root.string());
  std::map<std::string, Heap> kinds;
  for (const std::string& name : list.others) {
    if (is_unread_label_format(name) || datasets::is_table_name(name)) kinds[extension_of(name)].add(name);
  }
  std::vector<std::string> unread;
  unread.reserve(kinds.size());
  for (const auto& entry : kinds) unread.emplace_back(entry.second.first);
  if (!unread.empty()) {
    text += fmt::format("\n    labels may be in {}, in a form that gputrain does not read", listed(unread));
  } else if (const std::string examples = labels_in_names(list); !examples.empty()) {
    text += fmt::format("\n    labels may be in file names such as {}, which gputrain does not read", examples);
  }
  std::error_code unreadable;
  std::vector<std::string> beside;
  const Path parent = core::absolute_path(list.root / ".").parent_path();
  for (const auto& entry : std::filesystem::directory_iterator(parent, unreadable)) {
    const std::string name = entry.path().filename();
    if (datasets::is_table_name(name) && !datasets::is_junk_file(name)) beside.push_back("../" + name);
  }
  std::ranges::sort(beside);
  if (!beside.empty())
    text += fmt::format("\n    tables outside that folder are not looked at, such as {}", listed(beside));
  return {text,
          fmt::format(
              "put the images of each class in a folder of its name, such as cats/1.jpg or train/cats/1.jpg, or give "
              "{} with a CSV file of file names and labels",
              reading.labels_option)};
}

}  // namespace gputrain::images
