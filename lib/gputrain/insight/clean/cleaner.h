#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "gputrain/insight/status/run_state.h"

namespace gputrain::insight {

/// The reason in the status of a run while it is being deleted.
inline constexpr const char* kPartlyDeleted =
    "partly deleted by `gputrain clean`, which deletes the rest if you name it again";

/// What may be deleted of one run.
struct Cleaning {
  bool is_whole = false;
  /// The run directory itself, or else folders of checkpoints.
  std::vector<Path> doomed;
  /// For the user: what goes, and why the rest stays.
  std::string note;
};

class Cleaner {
 public:
  /// Nothing is deleted that one of `known` uses: its snapshot, a path in its command, or the target of a link in it.
  Cleaner(const std::vector<runs::RunDirectory>& known, Environment environment);

  /// Decides, and reads what stays to be sure that it is intact. The path of `run` must have no links in it.
  Cleaning plan(const runs::RunDirectory& run, const RunState& now, bool wants_whole) const;

  /// Decides again with the run's locks in hand, and deletes what both that and `agreed` allow.
  Cleaning clean(const runs::RunDirectory& run, const RunState& now, const Cleaning& agreed) const;

 private:
  void note_uses(const runs::RunDirectory& run);
  /// A run other than `except` that uses `folder` or something in it.
  std::optional<Path> user_of(const Path& folder, const Path& except) const;
  std::optional<std::string> why_not_whole(const runs::RunDirectory& run) const;
  Cleaning old_checkpoints(const runs::RunDirectory& run) const;
  Cleaning plan_for_ended(const runs::RunDirectory& run, bool wants_whole) const;

  Environment environment_;
  /// For each path, the runs that use it.
  std::map<Path, std::set<Path>> uses_;
};

}  // namespace gputrain::insight
