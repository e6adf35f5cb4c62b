#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gputrain/runs/divergence.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::runs {

inline constexpr int kCheckpointFormat = 1;

struct Checkpoint {
  std::int64_t step = 0;
  Path path;
  /// Filled in by verification. Has `files`, each with `bytes` and `xxh128`, and the writer's `state`.
  Json manifest;
};

std::string checkpoint_name(std::int64_t step);

/// The committed checkpoints, oldest first, not verified.
std::vector<Checkpoint> list_checkpoints(const RunDirectory& run);
/// 0 if there is none.
std::int64_t newest_step(const RunDirectory& run);

/// Empty if it is damaged or cannot be read.
std::optional<Json> read_manifest(const Checkpoint& checkpoint);

/// Reads the manifest and every file. Returns what is damaged, or nothing. Throws if the files cannot be
/// read just now, or are of a later format, since neither is damage.
std::optional<std::string> verify(Checkpoint& checkpoint);

/// The checkpoint to go on from; none if the run has yet to save. Damaged newer ones are set aside
/// with a warning. Throws, and moves nothing, if progress was saved but none of it can be used.
std::optional<Checkpoint> checkpoint_to_resume(const RunDirectory& run);

/// Renames a damaged checkpoint so that it is kept, but never read again.
void set_aside(const Checkpoint& checkpoint);
/// Whether this entry of checkpoints/ is a damaged or half-written checkpoint, or what a rewind has left.
bool is_set_aside(const Path& entry);

/// A new empty folder, which becomes a checkpoint when committed.
Path begin_checkpoint(const RunDirectory& run);
/// Removes what dead writers left. Only the run's one writer may call it.
void remove_partial_files(const RunDirectory& run);

/// Makes the files in `partial` durable, and then a checkpoint in one step. `known` has the manifest
/// entries of files whose writer has already computed them. `losses` are those since the checkpoint before.
void commit_checkpoint(const RunDirectory& run, const Path& partial, std::int64_t step, const Json& state,
                       std::optional<Losses> losses, const Json& known = Json::object());

/// Empty if its program has logged no loss, or an earlier release wrote it.
std::optional<LossRecord> loss_record_of(const Checkpoint& checkpoint);
std::optional<LossRecord> newest_loss_record(const RunDirectory& run);

/// Which of `steps`, oldest first, may go: all but the newest `keep` (two at least) and `best`.
std::vector<std::int64_t> steps_to_delete(std::vector<std::int64_t> steps, int keep, std::optional<std::int64_t> best);
/// Also keeps the last checkpoint from before the loss blew up.
void prune_checkpoints(const RunDirectory& run, int keep, std::optional<std::int64_t> best);

}  // namespace gputrain::runs
