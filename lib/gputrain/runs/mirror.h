#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "gputrain/core/clock.h"
#include "gputrain/core/environment.h"
#include "gputrain/core/error.h"
#include "gputrain/core/random.h"
#include "gputrain/runs/checkpoints.h"
#include "gputrain/runs/remote.h"

namespace gputrain::runs {

/// Another start has connected to the mirror since, and this one must leave it alone.
class MirrorLost : public Error {
 public:
  using Error::Error;
};

/// A second copy of a run. Its mirror.json lists what gputrain wrote there and has verified, and
/// nothing else is ever deleted. Each folder in fits/ is a mirror of its own. One thread at a time may use it.
class Mirror {
 public:
  Mirror(RunDirectory run, std::string destination, const Environment& environment, const Mirror* parent = nullptr);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror();

  /// Checks that the destination takes this run's files. Throws an InputError if it holds other work.
  /// With `restore`, first brings back what is newer there than here.
  void connect(bool restore);

  /// Copies what has changed, newest checkpoint first. Logs and metrics alone are worth a transfer only
  /// if `everything` is set. Returns whether all that is here is now there.
  bool update(bool everything);

  /// Compares all that a restore needs with what is there now. What differs is noted for the next `update`, and then
  /// this throws.
  void read_back();

  /// Ends the transfer under way, and all later ones. Any thread may call it.
  void cancel() { cancel_ = true; }

  Status::Mirror summary() const;

 private:
  std::int64_t newest_mirrored() const;
  /// The fits that the index names.
  Remote::Names mirrored_fits() const;
  Mirror& mirror_of_fit(const std::string& name);
  void restore_fits();
  bool update_own(bool everything);
  bool update_fits(bool everything);
  Remote::Names result_files() const;
  void restore_files();
  /// Carries out, on the side that lacks it, a rewind of the other side.
  void follow_rewinds_there();
  void follow_rewinds_here();
  void download_files(const Path& folder);
  void restore_run();
  bool restore_checkpoint(const std::string& name);
  void upload_checkpoint(const Checkpoint& checkpoint);
  void upload_files();
  void prune();
  std::optional<Json> read_index();
  /// Throws unless the destination is still as this writer left it.
  void require_ownership();
  void write_index(const Json& index);
  void send_index(const Json& index);
  Path empty_staging(const char* name = "staging") const;
  std::map<std::string, std::string> changed_files() const;

  RunDirectory run_;
  std::string destination_;
  Environment environment_;
  Path scratch_;
  std::atomic<bool> cancel_{false};
  const std::atomic<bool>& is_cancelled_;  // the top mirror's `cancel_`
  std::unique_ptr<Remote> remote_;
  std::string token_ = core::random_hex(16);  // the last writer to connect owns the mirror
  Json index_;                                // null until connected
  std::map<std::string, std::string> sent_;
  std::vector<std::int64_t> damaged_;
  double upload_seconds_ = 0;
  std::map<std::string, std::unique_ptr<Mirror>> fits_;
  core::Stopwatch since_all_fits_;
};

}  // namespace gputrain::runs
