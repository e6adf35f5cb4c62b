#include "gputrain/datasets/fetch.h"

#include <set>

#include "gputrain/datasets/download.h"
#include "gputrain/formats/archive.h"
#include "gputrain/formats/checksum.h"

namespace gputrain::datasets {

namespace {

constexpr const char* kSeal = ".checksum-v1";

/// Relative to `folder`.
std::set<Path> files_in(const Path& folder) {
  std::set<Path> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file() && entry.path().filename() != kSeal) {
      files.insert(entry.path().lexically_relative(folder));
    }
  }
  return files;
}

/// Repairs a copy. What the user put there stays, and a run that has a file open keeps the old one.
void move_files(const Path& from, const Path& to) {
  for (const Path& file : files_in(from)) {
    core::make_directories((to / file).parent_path());
    core::rename_path(from / file, to / file);
  }
}

/// Covers each file's name and content, since scratch file systems purge single files.
std::string seal_of(const Path& folder) {
  formats::Checksum checksum;
  for (const Path& file : files_in(folder)) checksum.add(file.string() + formats::checksum_of_file(folder / file));
  return checksum.hex() + "\n";
}

bool is_whole(const Path& folder) {
  const auto seal = core::try_read_file(folder / kSeal);
  return seal && *seal == seal_of(folder);
}

}  // namespace

bool fetch(const CatalogueItem& item, const Environment& environment) {
  const Path cache = cache_folder(environment);
  const Path folder = cache / item.name;
  if (is_whole(folder)) return false;
  const core::FileLock lock = lock_for_fetch(cache / ("." + item.name + ".lock"), item.name, std::chrono::hours(1));
  if (is_whole(folder)) return false;

  const Path partial = cache / (".partial-" + item.name);
  core::make_directories(partial);
  for (const Download& download : item.downloads) obtain(download, partial / download.file(), environment);
  const Path ready = partial / "ready";
  core::try_remove(ready);
  core::make_directories(ready);
  for (const Download& download : item.downloads) {
    if (formats::is_archive(download.file())) {
      formats::unpack_archive(partial / download.file(), ready);
    } else {
      core::rename_path(partial / download.file(), ready / download.file());
    }
  }
  if (std::filesystem::exists(folder)) {
    move_files(ready, folder);
  } else {
    core::rename_path(ready, folder);
  }
  core::replace_file(folder / kSeal, seal_of(folder));
  core::try_remove(partial);
  return true;
}

}  // namespace gputrain::datasets
