#include "gputrain/insight/clean/disk_usage.h"

#include <sys/stat.h>

namespace gputrain::insight {

std::vector<Path> entries_under(const Path& top) {
  std::vector<Path> found;
  for (std::vector folders{top}; !folders.empty();) {
    const Path folder = std::move(folders.back());
    folders.pop_back();
    std::error_code gone;
    if (!std::filesystem::is_directory(std::filesystem::symlink_status(folder, gone))) continue;
    for (const auto& entry : std::filesystem::directory_iterator(folder, gone)) {
      found.push_back(entry.path());
      if (entry.is_directory(gone)) folders.push_back(entry.path());
    }
  }
  return found;
}

std::uintmax_t DiskUsage::add_entry(const Path& path) {
  constexpr std::uintmax_t kBlockBytes = 512;
  struct stat facts{};
  if (::lstat(path.c_str(), &facts) != 0) return 0;
  const std::uintmax_t bytes = kBlockBytes * facts.st_blocks;
  if (S_ISDIR(facts.st_mode) || facts.st_nlink < 2) {
    unshared_ += bytes;
    return bytes;
  }
  const auto [file, is_new] = shared_.try_emplace({facts.st_dev, facts.st_ino}, File{bytes, facts.st_nlink});
  --file->second.other_names;
  return is_new ? bytes : 0;
}

std::uintmax_t DiskUsage::add(const Path& top) {
  std::uintmax_t bytes = add_entry(top);
  for (const Path& path : entries_under(top)) bytes += add_entry(path);
  return bytes;
}

std::uintmax_t DiskUsage::freed() const {
  std::uintmax_t bytes = unshared_;
  for (const auto& [inode, file] : shared_) bytes += file.other_names == 0 ? file.bytes : 0;
  return bytes;
}

}  // namespace gputrain::insight
