#include "gputrain/runs/rewind.h"

#include <fmt/format.h>

#include "gputrain/core/log.h"
#include "gputrain/core/random.h"
#include "gputrain/core/text.h"

namespace gputrain::runs {

namespace {

bool can_go_back_to(const RunDirectory& run, std::int64_t step) {
  return step == 0 || std::filesystem::exists(run.checkpoints() / checkpoint_name(step));
}

}  // namespace

std::vector<std::int64_t> rewinds_of(const RunDirectory& run) {
  return formats::field(run.description(), "rewinds", std::vector<std::int64_t>{});
}

Path rewind_run(const RunDirectory& run, std::int64_t step) {
  run.require_writer();
  Path aside = run.checkpoints() / fmt::format("rewound-to-{}-{}", step, core::random_hex(2));
  core::make_directories(aside);
  // The next start drops the later lines.
  if (std::filesystem::exists(run.metrics())) core::copy_whole_file(run.metrics(), aside / run.metrics().filename());
  if (std::filesystem::exists(run.final_weights()))
    core::rename_path(run.final_weights(), aside / run.final_weights().filename());
  run.update_status([&](Status& status) { status.step = status.checkpoint_step = step; });
  for (const Checkpoint& checkpoint : list_checkpoints(run)) {
    if (checkpoint.step > step) core::rename_path(checkpoint.path, aside / checkpoint.path.filename());
  }
  core::sync_directory(run.checkpoints());
  auto rewinds = rewinds_of(run);
  rewinds.push_back(step);
  run.describe({{"rewinds", rewinds}, {"way_back", nullptr}, {"finished_early", nullptr}});
  return aside;
}

std::optional<std::int64_t> record_rewind_step(const RunDirectory& run, double first_loss) {
  const auto record = newest_loss_record(run);
  if (!record || !record->is_blown_up(first_loss) || !can_go_back_to(run, record->sound_step)) return std::nullopt;
  run.describe({{"way_back", {{"from", newest_step(run)}, {"to", record->sound_step}}}});
  return record->sound_step;
}

std::optional<std::int64_t> recorded_rewind_step(const RunDirectory& run) {
  const Json note = formats::object_field(run.description(), "way_back");
  const std::int64_t step = formats::count_field(note, "to");
  if (note.empty() || formats::count_field(note, "from") != newest_step(run) || !can_go_back_to(run, step))
    return std::nullopt;
  return step;
}

void warn_if_diverged(const RunDirectory& run, const Checkpoint& checkpoint) {
  const auto record = loss_record_of(checkpoint);
  if (!record || !record->diverged || !can_go_back_to(run, record->sound_step)) return;
  core::log_warning(
      fmt::format("the loss blew up after step {}, and had not come back at step {}, where this start resumes",
                  record->sound_step, checkpoint.step),
      fmt::format("to go back, stop the run and use: gputrain checkpoints {} --rewind {}",
                  core::shell_quote(run.path().string()), record->sound_step));
}

}  // namespace gputrain::runs
