#pragma once

#include <string>

#include "gputrain/core/environment.h"
#include "gputrain/core/error.h"
#include "gputrain/core/file_lock.h"

namespace gputrain::datasets {

struct Download {
  std::string url;
  /// "md5", "sha256" or "git-sha1", and as many of its first digits as are published.
  std::string algorithm;
  std::string digest;
  /// 0 where it is not known.
  std::uintmax_t size = 0;
  /// A secret that grants access. It goes to the host of `url` alone, and into no command line or message.
  std::string token;
  /// The variable that names another server.
  std::string mirror_variable = "GPUTRAIN_MIRROR";

  std::string file() const { return url.substr(url.rfind('/') + 1); }
};

/// The server has answered, with the status 401, 403 or 404.
class Refusal : public Error {
 public:
  Refusal(const Error& error, int status) : Error(error), status_(status) {}
  int status() const { return status_; }

 private:
  int status_;
};

bool is_verified(const Download& download, const Path& file, const Environment& environment);

/// Makes `file` the verified download. It goes on from the part that `file` already holds.
void obtain(const Download& download, const Path& file, const Environment& environment);

struct Page {
  std::string headers;
  std::string body;
};

/// A small answer that has no checksum. It passes through the file `scratch`.
Page read_page(const Download& download, const Path& scratch, const Environment& environment);

/// Waits for any other fetch of `name`.
core::FileLock lock_for_fetch(const Path& lock_file, const std::string& name, Seconds patience);

}  // namespace gputrain::datasets
