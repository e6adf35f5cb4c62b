#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "gputrain/core/files.h"

namespace gputrain::datasets {

struct ImageFile {
  /// Such as "train/cat/1.jpg".
  std::string name;
  /// Which shard holds it, and where; -1 for a file of its own.
  std::int64_t shard = -1;
  std::int64_t offset = 0;
  std::int64_t size = 0;
};

/// The image files in a folder or in its tar shards, in the order of their names' bytes.
struct ImageList {
  Path root;
  std::vector<std::string> shards;
  std::vector<ImageFile> images;
  /// The class folders are named by their labels' numbers.
  bool numbered = false;
  /// The files that are neither images nor litter, in the same order.
  std::vector<std::string> others;
  std::int64_t litter = 0;
};

inline constexpr std::int64_t kMaxClasses = 1'000'000;

/// "train", "val" or "test" for the usual names of those splits, in any case; otherwise empty.
std::string_view split_named(std::string_view word);

/// A hidden file, what file servers, editors and operating systems leave behind, or a file in such a folder.
bool is_junk_file(std::string_view name);
/// Judges by the extension. Formats that cannot be decoded count, so that none is left out in silence.
bool is_image_name(std::string_view name);
bool is_decodable_name(std::string_view name);
bool is_table_name(std::string_view name);
/// Whether only the content can tell, because the name has no extension or one that is not known.
bool may_be_image(std::string_view name);

/// Such as "PNG", from the first `kSignatureBytes` of a file or more; empty if it is no image.
std::string_view image_format(std::string_view start);
inline constexpr std::size_t kSignatureBytes = 132;
bool is_read_format(std::string_view format);

/// `path` is a folder of images or of shards, one shard, or one image. Follows links, but not round in a circle.
/// `as_first_release` knows images only by their extensions, and little litter besides hidden files.
ImageList list_files(const Path& path, bool as_first_release = false);
/// The same, but throws if there are no images.
ImageList list_images(const Path& path);
[[noreturn]] void refuse_without_images(const ImageList& list, const Path& path);

}  // namespace gputrain::datasets
