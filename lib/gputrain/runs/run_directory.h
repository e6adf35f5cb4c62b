#pragma once

#include <memory>
#include <string>

#include "gputrain/core/file_lock.h"
#include "gputrain/core/files.h"
#include "gputrain/runs/status.h"

namespace gputrain::runs {

/// The layout of a run directory, and its small JSON files. docs/checkpoints.md describes them.
class RunDirectory {
 public:
  static constexpr int kFormatVersion = 1;

  /// With `cached`, the caller sees to it that run.json and status.json reach the disk.
  explicit RunDirectory(const Path& path, core::Durability durability = core::Durability::synced)
      : path_(core::absolute_path(path)), top_(path_), durability_(durability) {}
  /// Throws unless `path` holds a run that this release can read.
  static RunDirectory existing(const Path& path);
  /// A path that no run has yet, under `parent`.
  static Path fresh_path(const Path& parent, const std::string& name);

  const Path& path() const { return path_; }
  Path checkpoints() const { return path_ / "checkpoints"; }
  Path logs() const { return path_ / "logs"; }
  Path metrics() const { return path_ / "metrics.jsonl"; }
  Path final_weights() const { return path_ / "model.safetensors"; }
  Path best_weights() const { return path_ / "best.safetensors"; }
  Path fits() const { return path_ / "fits"; }
  /// The directory of one of the run's fits, which has the run's writer; see fits.h. With no name, the run itself.
  RunDirectory fit(const std::string& name) const;

  /// Makes the folders, and a run.json with a new id if there is none.
  void create() const;

  /// run.json; empty before `create`. Throws if a later release wrote it.
  Json description() const;
  /// Replaces the given keys of run.json.
  void describe(const Json& changes) const;

  Status status() const;
  /// Reads status.json, lets `change` alter it, and writes it. Never throws, since a full disk must be reported by the
  /// write that matters.
  void update_status(const std::function<void(Status&)>& change) const;
  void set_state(State state, const std::string& reason) const {
    update_status([&](Status& status) { status.set_state(state, reason); });
  }

  /// The launcher and the trainer each keep others of their kind out for as long as they live.
  enum class Role { controller, trainer };
  core::FileLock lock(Role role) const;
  bool is_locked(Role role) const;
  bool is_live() const { return is_locked(Role::controller) || is_locked(Role::trainer); }
  /// Frees the locks of a process that is known to have lost the run, such as one on a frozen node.
  void break_locks() const;

  /// A lock follows its file when the folder is moved, and outlasts its node's freeze. So the run's writer also leaves
  /// a token here, and looks for it before each write. This object and its copies then write only while it is there.
  void become_writer() const;
  /// For a process that the writer has started. Without a token nothing is checked.
  void write_as(std::string token) const { *token_ = std::move(token); }
  const std::string& token() const { return *token_; }
  /// The token of the present or last writer, if there has been one.
  std::optional<std::string> last_token() const;
  bool is_writer() const;
  void require_writer() const;

  /// Asks rank 0 to stop the run. A request by the user outlasts a requeue.
  void request_stop(const std::string& reason, bool by_user) const;
  struct StopRequest {
    std::string reason;
    bool by_user = false;
  };
  std::optional<StopRequest> stop_request() const;
  bool user_requested_stop() const { return stop_request().value_or(StopRequest{}).by_user; }
  void clear_stop_request() const;

 private:
  Path path_;
  /// Where the writer's token and the logs are.
  Path top_;
  core::Durability durability_;
  std::shared_ptr<std::string> token_ = std::make_shared<std::string>();
};

/// Hands a writer's token to the processes that it starts.
inline constexpr const char* kWriterVariable = "GPUTRAIN_WRITER";

}  // namespace gputrain::runs
