#include "gputrain/insight/clean/cleaner.h"

#include <algorithm>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gputrain/core/log.h"
#include "gputrain/core/process_table.h"
#include "gputrain/core/random.h"
#include "gputrain/core/system_error.h"
#include "gputrain/core/text.h"
#include "gputrain/insight/clean/disk_usage.h"
#include "gputrain/insight/clean/results.h"
#include "gputrain/launch/rerun/own_outputs.h"
#include "gputrain/launch/sweep/folder.h"
#include "gputrain/runs/best_value.h"
#include "gputrain/runs/checkpoints.h"
#include "gputrain/runs/fits.h"
#include "gputrain/runs/launch_record.h"

namespace gputrain::insight {

namespace {

namespace fs = std::filesystem;

struct stat facts_of(const Path& path) {
  struct stat facts{};
  ::lstat(path.c_str(), &facts);
  return facts;
}

bool is_real_folder(const Path& path) { return fs::is_directory(path) && fs::canonical(path) == path; }

// All but the locks, which `clean` may hold itself.
std::optional<std::string> why_untouchable(const runs::RunDirectory& run, const RunState& now) {
  const runs::Status status = run.status();
  if (facts_of(run.path()).st_uid != ::geteuid()) return "it belongs to another user";
  if (fs::exists(run.path() / "mirror.json")) return "it is the mirror of a run";
  if (now.may_go_on) return "it has not ended";
  if (sweep::is_sweep_run(run.path()) && sweep::is_running(run.path().parent_path())) return "its sweep is running";
  if (!status.exists || status.state == runs::State::unknown) return "its state is not known";
  if (status.updated != now.recorded.updated) return "it has just changed";
  if (has_ended(status.state)) return std::nullopt;
  // Locks and process ids may mean nothing outside their own machine.
  if (status.job_id.empty() && status.host != core::host_name())
    return fmt::format("it may still be running on {}; clean it from there", status.host);
  if (!core::processes_with("GPUTRAIN_RUN_DIR", run.path()).empty()) return "some of its processes are still alive";
  return std::nullopt;
}

// Those that stay besides the newest: the one from before a blow-up, and the best unless its weights have a file.
std::set<std::int64_t> valuable_steps(const runs::RunDirectory& fit, const std::vector<runs::Checkpoint>& all) {
  std::set<std::int64_t> steps = {all.back().step};
  if (const auto loss = runs::newest_loss_record(fit); loss && loss->diverged) steps.insert(loss->sound_step);
  const auto best = fs::exists(fit.best_weights()) ? std::nullopt : runs::best_value(fit);
  if (best && best->goal.name.find("val") != std::string::npos) steps.insert(best->step);
  return steps;
}

// It has a hidden name first, so a kill leaves no half of it under its own.
void remove_in_one_step(const Path& path) {
  const Path hidden = path.parent_path() / (".partial-" + core::random_hex(4));
  core::rename_path(path, hidden);
  fs::remove_all(hidden);
}

// Until the last step it is a run that opens, and that says what has happened to it.
void remove_run(const runs::RunDirectory& run) {
  run.set_state(runs::State::stopped, kPartlyDeleted);
  const std::vector<Path> entries(fs::directory_iterator(run.path()), {});
  for (const Path& entry : entries) {
    const std::string name = entry.filename();
    if (name != "run.json" && name != "status.json" && !name.ends_with(".lock")) remove_in_one_step(entry);
  }
}

}  // namespace

Cleaner::Cleaner(const std::vector<runs::RunDirectory>& known, Environment environment)
    : environment_(std::move(environment)) {
  std::set<Path> seen;
  for (const runs::RunDirectory& run : known) {
    try {
      if (const Path real = fs::canonical(run.path()); seen.insert(real).second) note_uses(runs::RunDirectory(real));
    } catch (...) {
      core::log_warning(
          fmt::format("cannot tell which files {} uses: {}", run.path().string(), core::current_error().what()));
    }
  }
}

void Cleaner::note_uses(const runs::RunDirectory& run) {
  const auto note = [&](const Path& path) {
    std::error_code missing;
    if (const Path real = fs::canonical(path, missing); !missing) uses_[real].insert(run.path());
  };
  for (const Path& entry : entries_under(run.path())) {
    if (S_ISLNK(facts_of(entry).st_mode)) note(entry);
  }
  const Json description = run.description();
  const Path directory = formats::text_field(description, "directory");
  for (const std::string& word : formats::field(description, "command", Command{})) {
    note(directory / word);
    note(directory / word.substr(word.find('=') + 1));
  }
  note(directory);
  const auto launch = runs::read_launch(run).value_or(runs::LaunchRecord{});
  note(launch.snapshot);
  // A job that has yet to start copies or reads these.
  for (const std::string& option : has_ended(run.status().state) ? Command{} : launch.options)
    note(directory / option.substr(option.find('=') + 1));
}

std::optional<Path> Cleaner::user_of(const Path& folder, const Path& except) const {
  for (auto use = uses_.lower_bound(folder);
       use != uses_.end() && core::stays_inside(use->first.lexically_relative(folder)); ++use) {
    for (const Path& run : use->second) {
      if (run != except && fs::exists(run)) return run;
    }
  }
  return std::nullopt;
}

std::optional<std::string> Cleaner::why_not_whole(const runs::RunDirectory& run) const {
  const std::string directory = formats::text_field(run.description(), "directory");
  if (launch::path_within(fs::current_path(), run.path())) return "you are in it";
  if (!directory.empty() && launch::path_within(directory, run.path())) return "it is also the folder of its code";
  // The status of an array's element does not change until that element starts.
  const bool is_element = run.path().filename().string().starts_with("task-") && !run.status().job_id.empty();
  if (is_element &&
      static_cast<double>(facts_of(run.path().parent_path() / "job.sbatch").st_mtime) > run.status().updated)
    return "its array was submitted again, so it may be queued";
  for (const Path& entry : entries_under(run.path())) {
    const Path inside = entry.lexically_relative(run.path());
    if (S_ISDIR(facts_of(entry).st_mode) && facts_of(entry).st_dev != facts_of(run.path()).st_dev)
      return inside.string() + " in it is on another disk";
    const bool is_ours = inside == "run.json" || *inside.begin() == "fits" || *inside.begin() == "snapshot" ||
                         inside.string().starts_with(".partial-");
    if (!is_ours && (inside.filename() == "run.json" || inside.filename() == ".git"))
      return "it holds " + inside.string();
  }
  if (const auto other = user_of(run.path(), run.path())) return other->string() + " uses it";
  const auto results = results_of(run);
  const auto fault = results.empty() ? std::nullopt : why_not_mirrored(run, results, environment_);
  return fault ? std::optional("it has the only copy of its result, since " + *fault) : std::nullopt;
}

Cleaning Cleaner::old_checkpoints(const runs::RunDirectory& run) const {
  Cleaning cleaning;
  std::vector<std::string> kept;
  for (const auto& [name, fit] : runs::list_fits(run)) {
    auto all = runs::list_checkpoints(fit);
    if (all.empty()) continue;
    if (!is_real_folder(fit.checkpoints())) {
      kept.emplace_back("its checkpoints are behind a link");
      continue;
    }
    std::vector<Path> old;
    const auto valuable = all.size() > 1 ? valuable_steps(fit, all) : std::set{all[0].step};
    for (const runs::Checkpoint& checkpoint : all) {
      if (valuable.contains(checkpoint.step) || !fs::exists(checkpoint.path / "manifest.json")) continue;
      if (const auto other = user_of(checkpoint.path, {})) {
        kept.push_back(fmt::format("{} uses step {}", other->string(), checkpoint.step));
      } else {
        old.push_back(checkpoint.path);
      }
    }
    for (const auto& entry : fs::directory_iterator(fit.checkpoints())) {
      if (runs::is_set_aside(entry.path()) && !user_of(entry.path(), {})) old.push_back(entry.path());
    }
    if (const auto damage = old.empty() ? std::nullopt : runs::verify(all.back())) {
      kept.push_back("its newest checkpoint is damaged: " + *damage);
      continue;
    }
    cleaning.doomed.insert(cleaning.doomed.end(), old.begin(), old.end());
  }
  if (!cleaning.doomed.empty()) kept.insert(kept.begin(), core::counted(std::ssize(cleaning.doomed), "old checkpoint"));
  cleaning.note = kept.empty() ? "no old checkpoints" : core::join(kept, "; ");
  return cleaning;
}

Cleaning Cleaner::plan_for_ended(const runs::RunDirectory& run, bool wants_whole) const {
  const bool is_finished = run.status().state == runs::State::finished;
  const auto obstacle = wants_whole ? why_not_whole(run) : std::nullopt;
  if (wants_whole && !obstacle) {
    const std::int64_t saved = runs::saved_steps(run);
    return {true,
            {run.path()},
            !results_of(run).empty() ? "the whole run; its result was read back from its mirror"
            : saved > 0              ? fmt::format("the whole run, with its {} saved steps", saved)
                                     : "the whole run"};
  }
  if (!is_finished) return {.note = obstacle ? "kept: " + *obstacle : "kept: it has not finished"};
  Cleaning cleaning = old_checkpoints(run);
  if (obstacle) cleaning.note += "; the run is kept: " + *obstacle;
  return cleaning;
}

Cleaning Cleaner::plan(const runs::RunDirectory& run, const RunState& now, bool wants_whole) const {
  if (const auto obstacle = why_untouchable(run, now)) return {.note = "kept: " + *obstacle};
  if (run.is_live()) return {.note = "kept: it is in use"};
  return plan_for_ended(run, wants_whole);
}

Cleaning Cleaner::clean(const runs::RunDirectory& run, const RunState& now, const Cleaning& agreed) const {
  const Path last_files = run.path().parent_path() / (".partial-" + core::random_hex(4));
  Cleaning cleaning;
  {
    const core::FileLock controller = run.lock(runs::RunDirectory::Role::controller);
    const core::FileLock trainer = run.lock(runs::RunDirectory::Role::trainer);
    if (const auto obstacle = why_untouchable(run, now)) return {.note = "kept: " + *obstacle};
    cleaning = plan_for_ended(run, agreed.is_whole);
    std::erase_if(cleaning.doomed, [&](const Path& path) { return std::ranges::count(agreed.doomed, path) == 0; });
    if (!cleaning.is_whole) {
      std::ranges::for_each(cleaning.doomed, remove_in_one_step);
      return cleaning;
    }
    remove_run(run);
    core::rename_path(run.path(), last_files);
  }
  fs::remove_all(last_files);  // NFS keeps a folder while a lock in it is open
  return cleaning;
}

}  // namespace gputrain::insight
