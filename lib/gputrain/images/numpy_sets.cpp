#include <algorithm>
#include <fmt/format.h>
#include <map>
#include <regex>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/images/formats.h"
#include "gputrain/images/names.h"
#include "gputrain/images/npy.h"

namespace gputrain::images {

namespace {

/// More .npy files than this in a folder are one for each image.
constexpr std::size_t kMostArrayFiles = 200;

/// An array, and what its name says.
struct NamedArray {
  Path file;
  /// In a .npz file.
  std::string member;
  /// The rest of the name, which tells data sets apart.
  std::string subject;
  Role role = Role::none;
  bool is_labels = false;
  /// Of two arrays for one purpose, that with the lower rank is used. -1 is neither images nor labels.
  int rank = -1;

  std::string name() const { return file.filename().string() + (member.empty() ? "" : ":" + member); }
};

NamedArray named_array(const Path& file, const std::string& text, const std::string& member) {
  static const std::vector<std::string> kImages = {"images", "x", "image", "imgs", "img", "data", "inputs", "features"};
  static const std::vector<std::string> kLabels = {"labels", "y", "label", "targets", "target", "lbls", "lbl"};
  static const std::regex glued("^([xy])(train|valid|val|test)|(train|valid|val|test)([xy])$", std::regex::icase);
  NamedArray array{.file = file, .member = member};
  for (const std::string& word : words_in(std::regex_replace(text.substr(0, 300), glued, "$1$3_$2$4"))) {
    const auto image = std::ranges::find(kImages, word);
    const auto label = std::ranges::find(kLabels, word);
    if (label != kLabels.end()) {
      array.is_labels = true;
      array.rank = static_cast<int>(label - kLabels.begin());
    } else if (image != kImages.end()) {
      if (!array.is_labels) array.rank = static_cast<int>(image - kImages.begin());
    } else if (const SplitName split = split_name(word); split.role != Role::none) {
      array.role = split.role;
    } else if (word != "arr") {
      array.subject += split.subject;
    }
  }
  std::ranges::copy_if(member.starts_with("arr_") ? file.stem().string() : text, std::back_inserter(array.subject),
                       [](char letter) { return letter >= '0' && letter <= '9'; });
  // np.savez(file, images, labels). Arrays in the other order are refused for their shapes.
  if (array.rank < 0 && (member == "arr_0" || member == "arr_1")) array.rank = 0, array.is_labels = member == "arr_1";
  return array;
}

std::vector<NamedArray> arrays_in(const Path& folder, bool usual_names_only) {
  std::vector<std::string> files;
  const auto add = [&](const Path& path, const std::string& prefix) {
    const std::string name = path.filename();
    const bool is_array = name.ends_with(".npy") || (name.ends_with(".npz") && !usual_names_only);
    if (is_array && !datasets::is_junk_file(name)) files.push_back(prefix + name);
  };
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    std::error_code unreadable;
    add(entry, "");
    if (!entry.is_directory(unreadable) || !split_name(name).is_plain()) continue;
    for (const auto& inner : std::filesystem::directory_iterator(entry, unreadable)) add(inner, name + "/");
  }
  std::ranges::sort(files);
  std::vector<NamedArray> arrays;
  for (const std::string& file : files) {
    const std::string stem = file.substr(0, file.size() - 4);
    if (file.ends_with(".npy")) {
      if (files.size() <= kMostArrayFiles || stem.find_first_of("0123456789") == std::string::npos)
        arrays.push_back(named_array(folder / file, stem, ""));
    } else if (files.size() <= kMostArrayFiles) {
      for (const std::string& member : npz_members(folder / file))
        arrays.push_back(named_array(folder / file, stem + "/" + member, member));
    }
  }
  return arrays;
}

class NumpySet {
 public:
  explicit NumpySet(std::vector<NamedArray> arrays) : arrays_(std::move(arrays)) {}

  /// The images and labels of the first of these splits that has both. Only test images may lack their labels.
  std::vector<NamedArray> pair(std::initializer_list<Role> roles) const {
    for (const Role role : roles) {
      const NamedArray* images = find(role, false);
      const NamedArray* labels = find(role, true);
      if (images != nullptr && labels != nullptr) return {*images, *labels};
      if (images != nullptr && role != Role::test) {
        throw InputError(fmt::format("{} has no labels", (images->file.parent_path() / images->name()).string()),
                         "save them beside it, with 'labels' or 'y' in the name");
      }
    }
    return {};
  }

 private:
  const NamedArray* find(Role role, bool is_labels) const {
    const NamedArray* best = nullptr;
    const auto order = [](const NamedArray& array) { return std::pair(!array.member.empty(), array.rank); };
    for (const NamedArray& array : arrays_) {
      if (array.role == role && array.is_labels == is_labels && (best == nullptr || order(array) < order(*best)))
        best = &array;
    }
    return best;
  }

  std::vector<NamedArray> arrays_;
};

std::vector<NpyBytes> bytes_of(const std::vector<NamedArray>& arrays) {
  std::vector<NpyBytes> result(arrays.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (result[i].file) continue;
    if (arrays[i].member.empty()) {
      const auto file = std::make_shared<const core::MappedFile>(arrays[i].file);
      result[i] = {arrays[i].file, file, file->bytes()};
      continue;
    }
    std::vector<std::string> members;
    for (const NamedArray& array : arrays) {
      if (array.file == arrays[i].file) members.push_back(array.member);
    }
    const std::vector<NpyBytes> unpacked = unpack_npz(arrays[i].file, members);
    for (std::size_t j = i, next = 0; j < arrays.size(); ++j) {
      if (arrays[j].file == arrays[i].file) result[j] = unpacked[next++];
    }
  }
  return result;
}

/// The arrays that go with `given`: those in it, or else those beside it.
std::vector<NamedArray> arrays_for_file(const Path& given) {
  std::vector<NamedArray> own;
  for (const std::string& member : given.extension() == ".npz" ? npz_members(given) : std::vector<std::string>{""}) {
    own.push_back(named_array(given, given.stem().string() + (member.empty() ? "" : "/" + member), member));
  }
  if (own.size() != 1) return own;
  std::vector<NamedArray> all = arrays_in(given.has_parent_path() ? given.parent_path() : ".", own[0].member.empty());
  std::erase_if(all, [&](const NamedArray& array) {
    return array.subject != own[0].subject || (own[0].role > Role::train && array.role != own[0].role);
  });
  return all;
}

}  // namespace

std::optional<Collection> read_numpy(const Path& path, const Reading& reading, bool usual_names_only) {
  const bool is_folder = std::filesystem::is_directory(path);
  if (!is_folder && path.extension() != ".npy" && path.extension() != ".npz") return std::nullopt;
  const std::vector<NamedArray> all = is_folder ? arrays_in(path, usual_names_only) : arrays_for_file(path);
  std::map<std::string, std::vector<NamedArray>> sets;
  std::vector<std::string> names;
  for (const NamedArray& array : all) {
    names.push_back(array.name());
    if (array.rank >= 0) sets[array.subject].push_back(array);
  }
  std::erase_if(sets, [](const auto& set) { return std::ranges::all_of(set.second, &NamedArray::is_labels); });
  const auto is_usual = [](const NamedArray& array) {
    return !array.is_labels && array.rank <= 1 && array.role <= Role::train;
  };
  if (is_folder && (usual_names_only ? !sets.contains("") || std::ranges::none_of(sets[""], is_usual) : all.empty()))
    return std::nullopt;
  if (sets.empty()) {
    throw InputError(fmt::format("the names of the arrays in {} do not say which are images and labels: {}",
                                 path.string(), listed(names)),
                     "name them x_train and y_train, or train_images and train_labels, and the same with val or test");
  }
  if (sets.size() > 1 && !sets.contains("")) {
    const NamedArray& first = sets.begin()->second[0];
    const NamedArray& last = sets.rbegin()->second[0];
    throw InputError(fmt::format("{} holds several data sets, such as {} and {}", path.string(), shown(first.name()),
                                 shown(last.name())),
                     first.file == last.file ? "save each in a file of its own"
                                             : "name a file of one, such as " + first.file.string());
  }
  const NumpySet set(sets.begin()->second);
  std::vector<NamedArray> used = set.pair({Role::train, Role::none});
  if (reading.val_data.empty() && (!used.empty() || reading.is_test_set))
    std::ranges::copy(set.pair({Role::val, Role::test}), std::back_inserter(used));
  if (used.empty()) {
    throw InputError(fmt::format("{} has no labelled training images, only {}", path.string(), listed(names)),
                     "add x_train and y_train");
  }
  const std::vector<NpyBytes> bytes = bytes_of(used);
  Collection collection =
      collect_arrays(used[0].member.empty() ? ".npy arrays" : ".npz arrays", read_npy_images(bytes[0], bytes[1]),
                     used.size() > 2 ? std::optional(read_npy_images(bytes[2], bytes[3])) : std::nullopt);
  collection.notes.train = listed({used[0].name(), used[1].name()});
  if (used.size() > 2) collection.notes.validation = listed({used[2].name(), used[3].name()});
  names.clear();
  for (const NamedArray& array : all) {
    const auto is_it = [&](const NamedArray& other) {
      return other.file == array.file && other.member == array.member;
    };
    if (std::ranges::none_of(used, is_it)) names.push_back(array.name());
  }
  if (!names.empty()) collection.notes.passed_over.push_back(listed(names));
  return collection;
}

}  // namespace gputrain::images
