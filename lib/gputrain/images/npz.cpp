#include <algorithm>
#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/archive_reader.h"
#include "gputrain/images/npy.h"
#include "gputrain/images/unpacked_cache.h"

namespace gputrain::images {

namespace {

constexpr std::size_t kMaxNpzMembers = 1000;

std::vector<formats::ArchiveEntry> npz_entries(const Path& file) {
  std::vector<formats::ArchiveEntry> entries;
  formats::ArchiveReader reader(file);
  while (auto entry = reader.next()) {
    if (entries.size() == kMaxNpzMembers)
      throw InputError(file.string() + " holds more than 1000 arrays", "stack the images in one array");
    if (entry->name.ends_with(".npy")) entry->name.resize(entry->name.size() - 4);
    entries.push_back(std::move(*entry));
  }
  return entries;
}

}  // namespace

std::vector<std::string> npz_members(const Path& file) {
  std::vector<std::string> names;
  for (const formats::ArchiveEntry& entry : npz_entries(file)) names.push_back(entry.name);
  return names;
}

std::vector<NpyBytes> unpack_npz(const Path& file, const std::vector<std::string>& members) {
  const std::vector<formats::ArchiveEntry> entries = npz_entries(file);
  const auto is_wanted = [&](const formats::ArchiveEntry& entry) {
    return std::ranges::count(members, entry.name) > 0;
  };
  const auto damaged = [&] { return InputError(file.string() + " is not a whole .npz file", "copy or save it again"); };
  std::int64_t total = 0;
  for (const formats::ArchiveEntry& entry : entries) {
    if (is_wanted(entry)) total += std::min(entry.size, kMaxUnpacked + 1);
  }
  if (total > kMaxUnpacked)
    throw InputError(file.string() + " unpacks to more than 64 GiB", "unzip it, and give the folder");
  // One copy holds them all, so that making room for one array never removes another.
  const auto unpack = [&](core::OutputFile& output) {
    formats::ArchiveReader reader(file);
    for (const formats::ArchiveEntry& entry : entries) {
      if (!reader.next()) throw damaged();
      if (!is_wanted(entry)) continue;
      std::int64_t left = entry.size;
      reader.read([&](std::string_view piece) {
        left -= std::ssize(piece);
        if (left < 0) throw damaged();
        output.write(piece);
      });
      if (left != 0) throw damaged();
    }
  };
  const auto copy = map_unpacked(core::MappedFile(file).bytes(), unpack, core::join(members, "\n"));
  std::vector<NpyBytes> arrays(members.size());
  std::string_view rest = copy->bytes();
  if (std::ssize(rest) != total) throw damaged();
  for (const formats::ArchiveEntry& entry : entries) {
    if (!is_wanted(entry)) continue;
    arrays[std::ranges::find(members, entry.name) - members.begin()] = {
        fmt::format("{:.80} in {}", entry.name, file.string()), copy, rest.substr(0, entry.size)};
    rest.remove_prefix(entry.size);
  }
  return arrays;
}

}  // namespace gputrain::images
