#include "gputrain/images/unpacked_cache.h"

#include <algorithm>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>
#include <vector>

#include "gputrain/core/environment.h"
#include "gputrain/core/file_lock.h"
#include "gputrain/core/system_error.h"
#include "gputrain/formats/checksum.h"

namespace gputrain::images {

namespace {

constexpr std::int64_t kKeptBytes = 2'000'000'000;
constexpr std::chrono::minutes kPatience{20};

Path private_folder() {
  const std::string temporary = Environment::current().text("TMPDIR");
  const Path folder = Path(temporary.empty() ? "/tmp" : temporary) / fmt::format("gputrain-unpacked-{}", ::geteuid());
  const std::string remedy = "set TMPDIR to a folder of your own on this node's disk";
  struct stat facts{};
  if ((::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) || ::lstat(folder.c_str(), &facts) != 0) {
    throw InputError(core::system_error("create the folder " + folder.string()).what(), remedy);
  }
  if (!S_ISDIR(facts.st_mode) || facts.st_uid != ::geteuid() || (facts.st_mode & 077U) != 0) {
    throw InputError(folder.string() + " is not a folder that only you can use", remedy);
  }
  return folder;
}

/// Removes the least recently used copies, and what a killed writer left. A mapped file outlives its name.
void make_room(const Path& folder) {
  std::vector<std::filesystem::directory_entry> copies;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().filename().string().starts_with(".partial-")) {
      core::try_remove(entry);
    } else if (entry.path().extension() == ".v1") {
      copies.push_back(entry);
    }
  }
  std::ranges::sort(copies, std::greater(), [](const auto& entry) { return entry.last_write_time(); });
  std::int64_t total = 0;
  for (const auto& entry : copies) {
    total += static_cast<std::int64_t>(entry.file_size());
    if (total > kKeptBytes) core::try_remove(entry);
  }
}

}  // namespace

std::shared_ptr<const core::MappedFile> map_unpacked(std::string_view packed,
                                                     const std::function<void(core::OutputFile&)>& unpack,
                                                     std::string_view part) {
  const Path folder = private_folder();
  const Path copy =
      folder / (formats::checksum_of(packed) + (part.empty() ? "" : "-" + formats::checksum_of(part)) + ".v1");
  const auto lock = core::FileLock::acquire(folder / "lock", kPatience);
  if (!lock) throw Error("another process has been unpacking into " + folder.string() + " for 20 minutes", "end it");
  if (::utimensat(AT_FDCWD, copy.c_str(), nullptr, 0) != 0) {
    if (lock->enforced()) make_room(folder);
    core::replace_file(copy, unpack);
  }
  return std::make_shared<core::MappedFile>(copy);
}

}  // namespace gputrain::images
