#include "gputrain/datasets/image_list.h"

#include <algorithm>
#include <climits>
#include <map>
#include <sys/stat.h>
#include <unistd.h>

#include "gputrain/core/system_error.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/shards.h"
#include "gputrain/formats/archive.h"

namespace gputrain::datasets {

namespace {

constexpr std::size_t kDeepest = 32;

using Ancestors = std::vector<std::pair<dev_t, ino_t>>;

bool was_junk_in_first_release(std::string_view name) {
  return name.starts_with('.') || name == "__MACOSX" || name == "lost+found";
}

void walk(const Path& folder, const std::string& prefix, Ancestors ancestors,
          const std::function<bool(std::string_view)>& passes_over,
          const std::function<void(const std::string&)>& visit) {
  struct stat facts{};
  if (::stat(folder.c_str(), &facts) != 0) throw core::system_error("read " + folder.string());
  if (std::ranges::count(ancestors, std::pair(facts.st_dev, facts.st_ino)) > 0) return;
  if (ancestors.size() > kDeepest) throw InputError(folder.string() + " is more than 32 folders deep", "flatten it");
  ancestors.emplace_back(facts.st_dev, facts.st_ino);
  std::error_code error;
  const std::filesystem::directory_iterator entries(folder, error);
  if (error) throw core::system_error("read " + folder.string(), error.value());
  for (const auto& entry : entries) {
    const std::string name = entry.path().filename();
    if (passes_over(name)) continue;
    if (entry.is_directory(error)) {
      walk(entry.path(), prefix + name + "/", ancestors, passes_over, visit);
    } else if (error && !is_image_name(name)) {
      // It may have been a whole class.
      throw InputError(entry.path().string() + " is a link that leads nowhere", "repair or remove it");
    } else {
      visit(prefix + name);
    }
  }
}

/// Moves to the images those other files whose content is an image.
void find_unnamed_images(ImageList& list) {
  // After so many files of one extension that are no images, the others are not opened.
  constexpr int kMostMisses = 100;
  std::map<std::string, int> misses;
  std::erase_if(list.others, [&](const std::string& name) {
    if (!may_be_image(name)) return false;
    int& missed = misses[std::string(name, 0, name.rfind('/') + 1) + Path(name).extension().string()];
    std::error_code unreadable;
    if (missed >= kMostMisses || !std::filesystem::is_regular_file(list.root / name, unreadable) ||
        ::access((list.root / name).c_str(), R_OK) != 0)
      return false;
    const bool is_image = is_read_format(image_format(core::read_part(list.root / name, 0, kSignatureBytes)));
    missed = is_image ? INT_MIN : missed + 1;
    if (is_image) list.images.push_back({name});
    return is_image;
  });
}

}  // namespace

ImageList list_files(const Path& path, bool as_first_release) {
  const bool is_folder = std::filesystem::is_directory(path);
  ImageList list{.root = is_folder ? path : path.parent_path()};
  const auto add = [&](const std::string& name) {
    if (is_image_name(name)) {
      list.images.push_back({name});
    } else if (core::lower_case(name).ends_with(".tar")) {
      list.shards.push_back(name);
    } else {
      list.others.push_back(name);
    }
  };
  if (!is_folder) {
    if (!std::filesystem::exists(path)) throw InputError(path.string() + " does not exist", "check the path");
    add(path.filename());
  } else {
    const auto passes_over = [&](std::string_view name) {
      const bool is_junk = as_first_release ? was_junk_in_first_release(name) : is_junk_file(name);
      list.litter += is_junk ? 1 : 0;
      return is_junk;
    };
    walk(path, "", {}, passes_over, add);
  }
  std::ranges::sort(list.others);
  if (!as_first_release) find_unnamed_images(list);
  // A tar file beside images is what they were unpacked from, and a picture beside shards is no data set.
  const auto in_a_folder = [](const ImageFile& image) { return image.name.find('/') != std::string::npos; };
  const bool indexed = std::erase(list.others, kShardIndex) > 0;
  if (indexed || (!list.shards.empty() && std::ranges::none_of(list.images, in_a_folder))) {
    ImageList packed = indexed ? read_shard_index(path) : scan_shards(list.root, list.shards);
    packed.others = core::concatenated(std::move(list.others), packed.others);
    list = std::move(packed);
  } else {
    list.others = core::concatenated(std::move(list.others), std::exchange(list.shards, {}));
  }
  if (as_first_release) std::erase_if(list.images, [](const ImageFile& image) { return !is_image_name(image.name); });
  std::ranges::stable_sort(list.images, {}, &ImageFile::name);
  return list;
}

ImageList list_images(const Path& path) {
  ImageList list = list_files(path);
  if (list.images.empty()) refuse_without_images(list, path);
  return list;
}

void refuse_without_images(const ImageList& list, const Path& path) {
  const auto packed = std::ranges::find_if(
      list.others, [](const std::string& name) { return formats::is_archive(name) && !name.ends_with(".tar"); });
  if (packed != list.others.end()) {
    throw InputError((list.root / *packed).string() + " is compressed, so it cannot be read in place",
                     "unpack it, or decompress it to a plain .tar file of images");
  }
  std::map<Path, std::string> kinds;
  for (const std::string& name : list.others) kinds.emplace(Path(name).extension(), name);
  std::vector<std::string> examples;
  for (const auto& kind : kinds) {
    if (examples.size() < 4) examples.push_back(kind.second);
  }
  throw InputError(
      !std::filesystem::is_directory(path)
          ? path.string() + " is no image, array or tar file"
          : "found no images in " + path.string() +
                (examples.empty()
                     ? ""
                     : ", only files that gputrain does not read as images, such as " + core::join(examples, ", ")),
      "give image files, tar shards of them, or IDX, CIFAR, .npy or .npz files; convert other formats, such as DICOM, "
      "HDF5, Parquet or pixels in a CSV file");
}

}  // namespace gputrain::datasets
