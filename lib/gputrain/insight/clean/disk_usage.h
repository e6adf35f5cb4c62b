#pragma once

#include <cstdint>
#include <map>
#include <sys/types.h>
#include <vector>

#include "gputrain/core/files.h"

namespace gputrain::insight {

/// Adds up the disk's blocks, as `du` does. A file with several names counts once, and no link is followed.
class DiskUsage {
 public:
  /// Returns the bytes that were not counted before.
  std::uintmax_t add(const Path& top);
  /// What deleting all that was added would free. A file that has a name elsewhere too stays on the disk.
  std::uintmax_t freed() const;

 private:
  struct File {
    std::uintmax_t bytes = 0;
    std::uintmax_t other_names = 0;
  };

  std::uintmax_t add_entry(const Path& path);

  std::uintmax_t unshared_ = 0;
  std::map<std::pair<dev_t, ino_t>, File> shared_;
};

/// All that is in the folder `top`, at any depth. No link is followed, and what vanishes or cannot be read is passed
/// over.
std::vector<Path> entries_under(const Path& top);

}  // namespace gputrain::insight
