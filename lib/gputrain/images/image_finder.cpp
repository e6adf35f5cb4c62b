#include "gputrain/images/image_finder.h"

#include <algorithm>
#include <map>

#include "gputrain/core/text.h"

namespace gputrain::images {

namespace {

/// Windows does not tell capitals apart, and spreadsheets drop the zeros before a number.
std::string loose_key(std::string_view name) {
  std::string key = name_key(name);
  if (const auto number = whole_number(key)) return std::to_string(*number);
  for (char& letter : key) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return key;
}

std::string_view parent_name(std::string_view path) {
  const std::string_view folder = folder_name(path);
  return base_name(folder.substr(0, folder.size() - 1));
}

std::size_t hash_of(std::string_view parent, std::string_view path) {
  return std::hash<std::string>()(loose_key(parent) + "/" + loose_key(image_stem(base_name(path))));
}

/// How many folders the two paths share, counted from their ends.
int shared_folders(std::string_view first, std::string_view second) {
  int count = 0;
  for (; !folder_name(first).empty() && loose_key(parent_name(first)) == loose_key(parent_name(second)); ++count) {
    first = first.substr(0, first.rfind('/'));
    second = second.substr(0, second.rfind('/'));
    if (folder_name(second).empty()) return count + 1;
  }
  return count;
}

}  // namespace

ImageFinder::ImageFinder(const datasets::ImageList& list) : list_(list) {
  std::map<std::string_view, Role> folders;
  for (const datasets::ImageFile& image : list.images) folders.try_emplace(folder_name(image.name));
  // "cars_test" is a split beside "cars_train", but "test_tube" is none.
  std::set<std::string> subjects = {""};
  for (const auto& folder : folders) {
    for (const std::string& part : core::split(folder.first, '/')) {
      all_folders_.insert(loose_key(part));
      if (const SplitName split = split_name(part); split.role == Role::train) subjects.insert(split.subject);
    }
  }
  for (auto& [folder, role] : folders) {
    for (const std::string& part : core::split(folder, '/')) {
      const SplitName split = split_name(part);
      if (role <= Role::train && split.role != Role::none && subjects.contains(split.subject)) role = split.role;
    }
    all_roles_.insert(role);
  }
  for (const datasets::ImageFile& image : list.images) {
    by_name_.emplace_back(hash_of("", image.name), std::ssize(roles_));
    by_folder_and_name_.emplace_back(hash_of(parent_name(image.name), image.name), std::ssize(roles_));
    roles_.push_back(folders[folder_name(image.name)]);
  }
  std::ranges::sort(by_name_);
  std::ranges::sort(by_folder_and_name_);
}

std::string ImageFinder::plain_path(std::string_view cell) {
  std::string path = name_key(cell);
  std::ranges::replace(path, '\\', '/');
  path = core::replace_all(std::move(path), "//", "/");
  return path.starts_with("./") ? path.substr(2) : path;
}

std::span<const ImageFinder::Index::value_type> ImageFinder::candidates(const std::string& path) const {
  const auto look_up = [&](const Index& index, std::string_view parent) {
    return std::span(std::ranges::equal_range(index, hash_of(parent, path), {}, &Index::value_type::first));
  };
  const std::string_view parent = parent_name(path);
  if (parent.empty()) return look_up(by_name_, "");
  const auto found = look_up(by_folder_and_name_, parent);
  // "cat/1.jpg" is not "dog/1.jpg", but a folder that is not here at all may have been renamed.
  return !found.empty() || all_folders_.contains(loose_key(parent)) ? found : look_up(by_name_, "");
}

std::vector<std::int64_t> ImageFinder::find(std::string_view cell, std::string_view folder, Role role) const {
  const std::string path = plain_path(cell);
  const auto found = candidates(path);
  std::vector<std::int64_t> best;
  std::array<int, 6> best_fit{};
  for (const auto& [hash, image] : found) {
    const std::string_view name = list_.images[image].name;
    const int shared = shared_folders(path, name);
    const Role own = roles_[image];
    const Role meant = role == Role::none ? split_name(parent_name(path)).role : role;
    // Each split often numbers its files from 0.
    const bool is_foreign = own != Role::none && meant != Role::none && own != meant;
    if (shared == 0 && is_foreign && (all_roles_.contains(meant) || role == Role::none)) continue;
    if (found.size() == 1) return {image};
    const std::string key = name_key(base_name(name));
    const std::array<int, 6> fit = {shared,
                                    own == (role == Role::none ? Role::train : role),
                                    name.starts_with(folder),
                                    !is_annotation_name(parent_name(name)),
                                    key == base_name(path),
                                    image_stem(key) == image_stem(base_name(path))};
    if (fit > best_fit) best.clear();
    if (best.empty() || fit == best_fit) best.push_back(image), best_fit = fit;
  }
  return best;
}

}  // namespace gputrain::images
