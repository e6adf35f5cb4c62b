#include <algorithm>
#include <fmt/format.h>
#include <set>

#include "gputrain/core/text.h"
#include "gputrain/images/folder_tree.h"
#include "gputrain/images/names.h"

namespace gputrain::images {

namespace {

/// Among more classes than this, one that is named "test" or "images" is taken at its word.
constexpr std::size_t kFewClasses = 50;

class Doubts {
 public:
  Doubts(const Level& level, const Path& root) : level_(level), root_(root), names_(names_of(level.folders)) {
    for (const auto& [name, members] : level.folders) inner_[name] = by_folder(members);
  }

  /// flowers/{daisy, rose, flowers/{daisy, rose}}, or cat, dog and test/{cat, dog}.
  std::optional<InputError> repeated_classes() const {
    for (const auto& [name, inner] : inner_) {
      const auto is_sibling = [&, own = name](const auto& folder) {
        return folder.first != own && inner_.contains(folder.first);
      };
      if (std::ranges::count_if(inner, is_sibling) < 2) continue;
      return refusal(
          fmt::format("{} holds the other classes again, as a copy or as a split", shown(name)),
          fmt::format("give --data {0} for that folder alone, or --val-data {0} to validate on it", path(name)));
    }
    return std::nullopt;
  }

  /// images/CLASS beside segmentations/CLASS, PATIENT/CLASS, CLASS/{train, test} or CLASS/{images, masks}.
  std::optional<InputError> shared_inner_folders() const {
    std::map<std::string_view, std::size_t> uses;
    std::size_t all = 0;
    for (const auto& outer : inner_) {
      for (const auto& folder : outer.second) ++uses[folder.first], ++all;
    }
    std::vector<std::string> shared;
    std::size_t shared_uses = 0;
    for (const auto& [name, count] : uses) {
      if (count < 2) continue;
      shared.emplace_back(name);
      shared_uses += count;
    }
    if (shared.size() < 2 || 2 * shared_uses < all) return std::nullopt;
    if (std::ranges::all_of(shared, [](const std::string& name) { return split_name(name).is_plain(); })) {
      return refusal(fmt::format("the same classes, with the splits {} in each", listed(shared)),
                     fmt::format("give {} to keep the splits apart", layout("CLASS/SPLIT")));
    }
    const auto plain = std::ranges::find_if_not(shared, is_annotation_name);
    if (plain != shared.end() && std::ranges::any_of(shared, is_annotation_name)) {
      return refusal(fmt::format("the same classes, with only one of {} in each", listed(shared)),
                     fmt::format("give {} for that folder alone", layout("CLASS/" + *plain)));
    }
    return refusal(fmt::format("the {} classes {}, which are inside those folders", uses.size(), listed(shared)),
                   fmt::format("give {} for the inner classes of one folder, or {} for those of all; if the folders "
                               "are splits, give one as --data and another as --val-data",
                               layout(first_plain() + "/CLASS"), layout("ANY/CLASS")));
  }

  /// Splits without class folders, or a test folder beside the classes.
  std::optional<InputError> split_among_classes() const {
    for (const std::string& name : names_) {
      const SplitName split = split_name(name);
      // A train is also a vehicle, and "valid" beside "invalid" is a class.
      const auto negates = [&](const std::string& other) {
        return other.size() > name.size() && !split_name(other).is_plain() &&
               core::lower_case(other).ends_with(core::lower_case(name));
      };
      const auto is_its_training = [&](const std::string& other) {
        return split_name(other).role == Role::train && split_name(other).subject == split.subject;
      };
      if (split.role == Role::none || split.role == Role::train) continue;
      if (std::ranges::any_of(names_, is_its_training)) {
        return refusal("splits, whose images have no class folders", needs_labels());
      }
      if (split.is_plain() && names_.size() <= kFewClasses && std::ranges::none_of(names_, negates)) {
        return refusal(fmt::format("{} is a split and no class", shown(name)),
                       fmt::format("move {} elsewhere if it is a split", path(name)));
      }
    }
    return std::nullopt;
  }

  /// images/ beside masks/, or part_1/ beside part_2/.
  std::optional<InputError> storage_folders() const {
    const auto containers = static_cast<std::size_t>(std::ranges::count_if(names_, is_container_name));
    const bool has_containers = containers > 0 && (names_.size() <= 4 || 2 * containers >= names_.size());
    if (!has_containers && !has_annotations()) return std::nullopt;
    const std::string name = first_plain();
    const Folders& inner = inner_.at(name);
    if (inner.size() < 2) return refusal("folders that only store the images, and do not label them", needs_labels());
    return refusal(fmt::format("the {} classes {} in {}", inner.size(), listed(names_of(inner)), shown(name)),
                   fmt::format("give {} for those", layout(name + "/CLASS")));
  }

 private:
  /// "mask" beside "no_mask" is a class. Otherwise such a folder repeats the file names of another.
  bool has_annotations() const {
    if (names_.size() > 4 || std::ranges::count_if(names_, [](auto& name) { return mentions(name, {"mask"}); }) > 1) {
      return false;
    }
    std::set<std::string_view> stems;
    for (const Member& member : level_.folders.at(first_plain())) stems.insert(image_stem(base_name(member.rest)));
    return std::ranges::any_of(level_.folders, [&](const auto& folder) {
      if (!is_annotation_name(folder.first)) return false;
      return !mentions(folder.first, {"mask"}) || std::ranges::any_of(folder.second, [&](const Member& member) {
        const std::string_view stem = image_stem(base_name(member.rest));
        return stems.contains(stem) || stems.contains(stem.substr(0, stem.find_last_of("_-")));
      });
    });
  }

  /// The folder that is most likely to hold the photographs.
  std::string first_plain() const {
    auto found = std::ranges::find_if(names_, is_container_name);
    if (found == names_.end()) found = std::ranges::find_if_not(names_, is_annotation_name);
    return found == names_.end() ? names_[0] : *found;
  }

  static std::string needs_labels() { return "give --labels with a CSV file of file names and labels"; }
  std::string path(std::string_view name) const { return core::shell_quote((root_ / level_.path / name).string()); }
  std::string layout(const std::string& end) const { return "--layout " + core::shell_quote(level_.pattern + end); }

  InputError refusal(const std::string& other_reading, const std::string& remedy) const {
    return {fmt::format("the folders in {} can be read in two ways:\n    1. the {} classes {}\n    2. {}",
                        (root_ / level_.path).string(), names_.size(), listed(names_), other_reading),
            fmt::format("for 1, give {}; for 2, {}", layout("CLASS"), remedy)};
  }

  const Level& level_;
  const Path& root_;
  std::vector<std::string> names_;
  std::map<std::string_view, Folders> inner_;
};

}  // namespace

std::optional<InputError> doubt_classes(const Level& level, const Path& root) {
  const Doubts doubts(level, root);
  for (const auto check : {&Doubts::repeated_classes, &Doubts::shared_inner_folders, &Doubts::split_among_classes,
                           &Doubts::storage_folders}) {
    if (auto doubt = (doubts.*check)()) return doubt;
  }
  return std::nullopt;
}

}  // namespace gputrain::images
