#include <archive.h>
#include <archive_entry.h>
#include <fmt/format.h>
#include <unistd.h>

#include "gputrain/core/log.h"
#include "gputrain/core/mapped_file.h"
#include "gputrain/core/random.h"
#include "gputrain/core/system_error.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/shards.h"
#include "gputrain/formats/archive_reader.h"

namespace gputrain::datasets {

namespace {

constexpr std::string_view kHeading = "gputrain shards ";
constexpr std::string_view kVersion = "1";

std::string escaped(const std::string& name) {
  return core::replace_all(core::replace_all(core::replace_all(name, "%", "%25"), "\n", "%0A"), "\t", "%09");
}

std::string unescaped(const std::string& name) {
  return core::replace_all(core::replace_all(core::replace_all(name, "%09", "\t"), "%0A", "\n"), "%25", "%");
}

/// Packs images from `next` on, and returns the first that is left. Equal images give equal bytes.
std::size_t write_shard(const ImageList& list, std::size_t next, const Path& file, std::int64_t shard_bytes) {
  const std::unique_ptr<archive, int (*)(archive*)> tar(archive_write_new(), archive_write_free);
  const auto check = [&](bool done) {
    if (!done) throw core::system_error("write " + file.string(), archive_errno(tar.get()));
  };
  // GNU's format takes names of any length as they are, in whatever encoding.
  archive_write_set_format_gnutar(tar.get());
  check(archive_write_open_filename(tar.get(), file.c_str()) == ARCHIVE_OK);
  for (; next < list.images.size() && archive_filter_bytes(tar.get(), 0) < shard_bytes; ++next) {
    const core::MappedFile image(list.root / list.images[next].name);
    const std::string_view bytes = image.bytes();
    const std::unique_ptr<archive_entry, void (*)(archive_entry*)> entry(archive_entry_new(), archive_entry_free);
    archive_entry_copy_pathname(entry.get(), list.images[next].name.c_str());
    archive_entry_set_mode(entry.get(), AE_IFREG | 0644);
    archive_entry_set_size(entry.get(), std::ssize(bytes));
    check(archive_write_header(tar.get(), entry.get()) >= ARCHIVE_WARN);
    check(bytes.empty() || archive_write_data(tar.get(), bytes.data(), bytes.size()) == std::ssize(bytes));
    if (next % 256 == 0 && ::isatty(STDERR_FILENO) != 0)
      core::log_transient(fmt::format("{} of {} images", next, list.images.size()));
  }
  check(archive_write_close(tar.get()) == ARCHIVE_OK);
  core::sync_file(file);
  return next;
}

/// Made by reading the shard back, which checks it too.
std::string index_of(const Path& shard) {
  std::string lines = fmt::format("shard\t0\t{}\t{}\n", std::filesystem::file_size(shard), shard.filename().string());
  formats::ArchiveReader reader(shard);
  while (const auto entry = reader.next()) {
    lines += fmt::format("image\t{}\t{}\t{}\n", entry->offset.value(), entry->size, escaped(entry->name));
  }
  return lines;
}

}  // namespace

std::int64_t pack_shards(const ImageList& list, const Path& destination, std::int64_t shard_bytes) {
  if (!list.shards.empty()) throw InputError(list.root.string() + " holds shards already", "give a folder of images");
  const Path folder = std::filesystem::weakly_canonical(core::absolute_path(destination));
  if (std::filesystem::exists(folder) &&
      !(std::filesystem::is_directory(folder) && std::filesystem::is_empty(folder))) {
    throw InputError(destination.string() + " exists already", "name a new folder for the shards");
  }
  const Path partial = folder.parent_path() / (".partial-" + core::random_hex(4) + "-" + folder.filename().string());
  core::make_directories(partial);
  try {
    core::OutputFile index(partial / kShardIndex);
    index.write(fmt::format("{}{}\n", kHeading, kVersion));
    std::int64_t shards = 0;
    for (std::size_t next = 0; next < list.images.size(); ++shards) {
      const Path shard = partial / fmt::format("shard-{:06}.tar", shards);
      next = write_shard(list, next, shard, shard_bytes);
      index.write(index_of(shard));
    }
    // Tables may hold the labels. More text files than this are one for each image.
    constexpr std::ptrdiff_t kMostTexts = 1000;
    const bool copies_texts = std::ranges::count_if(list.others, is_table_name) <= kMostTexts;
    for (const std::string& name : list.others) {
      if (!is_table_name(name) || (!copies_texts && name.ends_with(".txt"))) continue;
      core::make_directories((partial / name).parent_path());
      core::copy_whole_file(list.root / name, partial / name);
    }
    index.write("end\n");
    index.sync();
    core::sync_directory(partial);
    core::rename_path(partial, folder);
    core::sync_directory(folder.parent_path());
    core::clear_transient();
    return shards;
  } catch (...) {
    core::try_remove(partial);
    throw;
  }
}

ImageList read_shard_index(const Path& root) {
  const Path file = root / kShardIndex;
  ImageList list{.root = root};
  std::int64_t number = 0;
  std::int64_t shard_size = -1;
  bool ended = false;
  const auto damaged = [&] {
    return InputError(fmt::format("{} is damaged or cut short at line {}", file.string(), number),
                      "copy it again, or remove it: shards can be read without it");
  };
  core::read_lines(file, 0, [&](std::string_view line) {
    line.remove_suffix(1);
    if (++number == 1) {
      if (!line.starts_with(kHeading)) throw damaged();
      if (line.substr(kHeading.size()) == kVersion) return;
      throw InputError(file.string() + " was written by a later gputrain",
                       "use that version, or pack the images again");
    }
    ended = line == "end";
    if (ended) return;
    const std::vector<std::string> fields = core::split(line, '\t');
    if (fields.size() != 4) throw damaged();
    const std::int64_t offset = core::parse_integer(fields[1]).value_or(-1);
    const std::int64_t size = core::parse_integer(fields[2]).value_or(-1);
    if (offset < 0 || size < 0) throw damaged();
    if (fields[0] == "shard" && core::stays_inside(fields[3])) {
      std::error_code absent;
      if (std::filesystem::file_size(root / fields[3], absent) != static_cast<std::uintmax_t>(size)) {
        throw InputError(fmt::format("{} is missing, or does not have {} bytes", (root / fields[3]).string(), size),
                         "copy it again");
      }
      list.shards.push_back(fields[3]);
      shard_size = size;
    } else if (fields[0] == "image" && offset <= shard_size && size <= shard_size - offset) {
      list.images.push_back({unescaped(fields[3]), std::ssize(list.shards) - 1, offset, size});
    } else {
      throw damaged();
    }
  });
  if (!ended) throw damaged();
  return list;
}

}  // namespace gputrain::datasets
