#include <algorithm>
#include <cctype>
#include <cmath>
#include <fmt/format.h>
#include <map>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/image_list.h"
#include "gputrain/datasets/shards.h"
#include "gputrain/formats/archive_reader.h"

namespace gputrain::datasets {

namespace {

constexpr std::int64_t kMaxLabel = 32;

/// "train/" for "train-0001.tar" or "train/a.tar"; empty if the name has no such word.
std::string split_of_shard(std::string name) {
  std::ranges::replace_if(name, [](unsigned char letter) { return std::isalpha(letter) == 0; }, ' ');
  for (const std::string& word : core::words_of(name)) {
    if (!split_named(word).empty()) return std::string(split_named(word)) + "/";
  }
  return "";
}

/// Whether a folder above the image's own is a split.
bool names_its_split(const std::string& member) {
  std::vector<std::string> parts = core::split(member, '/');
  parts.resize(std::max<std::size_t>(parts.size(), 2) - 2);
  return std::ranges::any_of(parts, [](const std::string& part) { return !split_named(part).empty(); });
}

/// What WebDataset's files of one sample share: the name up to the first dot of its last part.
std::string key_of(const std::string& member) { return member.substr(0, member.find('.', member.rfind('/') + 1)); }

std::int64_t read_label(formats::ArchiveReader& reader, const formats::ArchiveEntry& entry, const Path& shard) {
  std::string text;
  if (entry.size <= kMaxLabel) reader.read([&](std::string_view piece) { text += piece; });
  const double label = core::parse_number(core::trim(text)).value_or(-1);
  if (label < 0 || label >= kMaxClasses || label != std::floor(label)) {
    throw InputError(fmt::format("{:.200} in {} holds no label", entry.name, shard.string()),
                     fmt::format("write one whole number from 0 to {} in it", kMaxClasses - 1));
  }
  return static_cast<std::int64_t>(label);
}

struct Contents {
  std::map<std::string, ImageFile> images;
  std::map<std::string, std::int64_t> labels;
  /// The first file of each other kind.
  std::map<Path, std::string> others;
};

Contents contents_of(const Path& shard) {
  Contents contents;
  const auto plain = [](const std::string& name) { return Path(name).lexically_normal().relative_path().string(); };
  formats::ArchiveReader reader(shard);
  while (const auto entry = reader.next()) {
    const std::string name = plain(entry->name);
    if (is_junk_file(name) || entry->kind == formats::ArchiveEntry::Kind::folder) continue;
    if (name.ends_with(".cls")) contents.labels[key_of(name)] = read_label(reader, *entry, shard);
    const bool is_image =
        is_image_name(name) || (may_be_image(name) && entry->offset && entry->size > 0 &&
                                is_read_format(image_format(core::read_part(shard, *entry->offset, kSignatureBytes))));
    if (!is_image && !name.ends_with(".cls")) contents.others.emplace(Path(name).extension(), name);
    if (!is_image) continue;
    if (entry->kind == formats::ArchiveEntry::Kind::hard_link && contents.images.contains(plain(entry->target))) {
      contents.images[name] = contents.images[plain(entry->target)];
    } else if (entry->kind == formats::ArchiveEntry::Kind::file && entry->offset) {
      contents.images[name] = {.offset = *entry->offset, .size = entry->size};
    } else {
      throw InputError(fmt::format("{:.200} in {} is compressed, sparse or a link", name, shard.string()),
                       "pack the images with `gputrain pack`, or with `tar --dereference` and no compression");
    }
  }
  return contents;
}

}  // namespace

ImageList scan_shards(const Path& root, std::vector<std::string> shards) {
  std::ranges::sort(shards);
  ImageList list{.root = root, .shards = std::move(shards)};
  for (std::int64_t shard = 0; shard < std::ssize(list.shards); ++shard) {
    const Path file = root / list.shards[shard];
    const std::string split = split_of_shard(list.shards[shard]);
    Contents contents = contents_of(file);
    if (list.images.empty()) list.numbered = !contents.labels.empty();
    for (const auto& other : contents.others) list.others.push_back(list.shards[shard] + ":" + other.second);
    for (auto& [member, image] : contents.images) {
      const auto label = contents.labels.find(key_of(member));
      if (list.numbered != (label != contents.labels.end())) {
        throw InputError(fmt::format("only some images have a .cls file; see {:.200} in {}", member, file.string()),
                         "give every image one, or none");
      }
      if (list.numbered) {
        image.name = fmt::format("{}{}/{}", split, label->second, core::replace_all(member, "/", "_"));
      } else if (member.find('/') == std::string::npos) {  // a shard a class, as ImageNet comes
        image.name = fmt::format("{}{}/{}", split, file.stem().string(), member);
      } else {
        image.name = names_its_split(member) ? member : split + member;
      }
      image.shard = shard;
      list.images.push_back(std::move(image));
    }
  }
  return list;
}

}  // namespace gputrain::datasets
