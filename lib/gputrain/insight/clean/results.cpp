#include "gputrain/insight/clean/results.h"

#include <algorithm>

#include "gputrain/core/random.h"
#include "gputrain/core/system_error.h"
#include "gputrain/insight/clean/disk_usage.h"
#include "gputrain/launch/rerun/own_outputs.h"
#include "gputrain/runs/checkpoints.h"
#include "gputrain/runs/fits.h"
#include "gputrain/runs/remote.h"

namespace gputrain::insight {

namespace {

namespace fs = std::filesystem;

bool is_bookkeeping(const std::string& name) {
  constexpr std::array kNames = {"run.json",    "status.json", "attempts.json", "metrics.jsonl", "sweep.json",
                                 "stop.json",   "job.sbatch",  "report.html",   "logs",          "tensorboard",
                                 "evaluations", "config",      "snapshot",      "fits",          "wandb"};
  return name.starts_with('.') || std::ranges::count(kNames, name) > 0;
}

bool has_final_weights(const runs::RunDirectory& fit) {
  return fs::exists(fit.final_weights()) || fs::exists(fit.path() / "adapter") || fs::exists(fit.path() / "model");
}

void link_into(const Path& staging, const Path& run, const Path& result) {
  std::vector<Path> files = entries_under(result);
  files.push_back(result);
  for (const Path& file : files) {
    if (!fs::is_regular_file(fs::symlink_status(file))) continue;
    const Path link = staging / file.lexically_relative(run);
    core::make_directories(link.parent_path());
    fs::create_hard_link(file, link);
  }
}

}  // namespace

std::vector<Path> results_of(const runs::RunDirectory& run) {
  std::vector<Path> results;
  auto fits = runs::inner_fits(run);
  fits.push_back({runs::kTopFit, run});
  for (const auto& [name, fit] : fits) {
    if (run.status().state != runs::State::finished && !has_final_weights(fit)) continue;
    for (const auto& entry : fs::directory_iterator(fit.path())) {
      if (!is_bookkeeping(entry.path().filename()) && entry.path() != fit.checkpoints())
        results.push_back(entry.path());
    }
    if (const auto all = runs::list_checkpoints(fit); !all.empty()) results.push_back(all.back().path);
    // A program that resumes by itself may use the same name for its folder.
    std::error_code missing;
    for (const auto& entry : fs::directory_iterator(fit.checkpoints(), missing)) {
      if (!fs::exists(entry.path() / "manifest.json", missing) && !runs::is_set_aside(entry.path()))
        results.push_back(entry.path());
    }
  }
  std::ranges::sort(results);
  results.erase(std::ranges::unique(results).begin(), results.end());
  return results;
}

std::optional<std::string> why_not_mirrored(const runs::RunDirectory& run, const std::vector<Path>& results,
                                            const Environment& environment) {
  std::string mirror = run.status().mirror.destination;
  if (mirror.empty()) return "it has no mirror";
  if (runs::is_local_destination(mirror)) {
    mirror = Path(formats::text_field(run.description(), "directory")) / mirror;
    if (launch::path_within(mirror, run.path())) return "its mirror is the run itself";
  }
  const Path scratch = run.path() / (".partial-" + core::random_hex(4));
  std::optional<std::string> fault;
  try {
    core::make_directories(scratch / "results");
    for (const Path& result : results) link_into(scratch / "results", run.path(), result);
    const std::atomic<bool> never{false};
    if (!runs::open_remote(mirror, scratch, environment, never)->has_copy_of(scratch / "results"))
      fault = "its mirror does not have all of it";
  } catch (...) {
    fault = std::string("its mirror cannot be read back: ") + core::current_error().what();
  }
  core::try_remove(scratch);
  return fault;
}

}  // namespace gputrain::insight
