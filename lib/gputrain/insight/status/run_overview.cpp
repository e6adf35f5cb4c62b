#include "gputrain/insight/status/run_overview.h"

#include <fmt/format.h>

#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/insight/clean/disk_usage.h"
#include "gputrain/insight/report/history.h"
#include "gputrain/insight/wording.h"
#include "gputrain/launch/rerun/earlier_start.h"
#include "gputrain/runs/best_value.h"
#include "gputrain/runs/checkpoints.h"

namespace gputrain::insight {

namespace {

namespace fs = std::filesystem;
using formats::text_field;

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

void add_start(const runs::RunDirectory& run, Json& overview) {
  overview.update({{"started_with", nullptr}, {"options", Json::array()}, {"snapshot", nullptr}});
  try {
    const launch::EarlierStart start = launch::read_earlier_start(run);
    overview.update({{"started_with", start.command},
                     {"options", start.options},
                     {"snapshot", text_or_null(launch::snapshot_of(run, start))}});
  } catch (const Error& error) {
    core::log_warning(error.what(), error.remedy());
  }
}

Json changed_code(const Json& description) {
  Json changed = Json::array();
  const Json code = formats::object_field(description, "code");
  for (const auto& [file, checksum] : code.items()) {
    std::error_code missing;
    try {
      if (!fs::is_regular_file(file, missing) || checksum != formats::checksum_of_file(file)) changed.push_back(file);
    } catch (const Error&) {
      continue;  // another user's, about which nothing can be said
    }
  }
  return changed;
}

void add_attempts(const runs::RunDirectory& run, const RunState& now, Json& overview) {
  Json& attempts = overview["attempts"] = Json::array();
  Json& error = overview["last_error"];
  for (const runs::Attempt& attempt : read_history(run, now).attempts) {
    attempts.push_back({{"started", core::format_date(attempt.started)},
                        {"seconds", attempt.ended - attempt.started},
                        {"job_id", text_or_null(attempt.job_id)},
                        {"nodes", attempt.nodes},
                        {"ranks", attempt.ranks},
                        {"gpus", attempt.gpus},
                        {"from_step", attempt.from_step},
                        {"reason", attempt.reason}});
    const bool has_failed =
        attempt.exit_code != kExitFinished && attempt.exit_code != kExitStopped && attempt.reason != "still running";
    if (has_failed && !attempt.reason.empty()) error = {{"attempt", attempts.size()}, {"text", attempt.reason}};
  }
  if (now.state == runs::State::failed && (error.is_null() || error["text"] != now.reason))
    error = {{"attempt", nullptr}, {"text", now.reason}};
}

Json overview_of_fits(const runs::RunDirectory& run) {
  Json fits = Json::array();
  for (const auto& [name, fit] : runs::list_fits(run)) {
    Json& row = fits.emplace_back(Json{{"name", name},
                                       {"settings", formats::object_field(fit.description(), "settings")},
                                       {"best", nullptr},
                                       {"checkpoints", Json::array()}});
    for (const runs::Checkpoint& checkpoint : runs::list_checkpoints(fit))
      row["checkpoints"].push_back(checkpoint.step);
    if (const auto best = runs::best_value(fit))
      row["best"] = {{"metric", best->goal.name},
                     {"goal", best->goal.is_max ? "max" : "min"},
                     {"value", best->value},
                     {"step", best->step}};
  }
  return fits;
}

void add_files(const runs::RunDirectory& run, Json& overview) {
  DiskUsage usage;
  std::uintmax_t total = 0;
  std::vector<Json> files;
  for (const Path& path : std::set<Path>(fs::directory_iterator(run.path()), {})) {
    const std::uintmax_t bytes = usage.add(path);
    total += bytes;
    const std::string name = path.filename();
    if (!name.starts_with('.'))
      files.push_back({{"name", name + (fs::is_directory(fs::symlink_status(path)) ? "/" : "")}, {"bytes", bytes}});
  }
  std::ranges::stable_sort(files, std::greater(), [](const Json& file) { return file["bytes"].get<std::uintmax_t>(); });
  overview.update({{"files", files}, {"bytes", total}});
}

class Screen {
 public:
  void add(const std::string& label, const std::string& text) {
    text_ += fmt::format("{:{}}{}\n", label, kLabelWidth, printable(text));
  }

  /// As many on a line as fit, on at most `most` lines.
  void add_list(std::string label, const std::vector<std::string>& items, int most) {
    constexpr std::size_t kWidth = 100 - kLabelWidth;
    std::string line;
    for (std::size_t i = 0; i < items.size(); ++i) {
      if (!line.empty() && line.size() + 2 + items[i].size() > kWidth) {
        if (--most == 0) return add(label, fmt::format("{}, and {} more", line, items.size() - i));
        add(std::exchange(label, ""), std::exchange(line, ""));
      }
      line += (line.empty() ? "" : ", ") + items[i];
    }
    if (!line.empty()) add(label, line);
  }

  /// The last `most`, a line each.
  void add_last(std::string label, const std::vector<std::string>& lines, std::size_t most) {
    const std::size_t hidden = lines.size() - std::min(lines.size(), most);
    if (hidden > 0) add(std::exchange(label, ""), fmt::format("({} more, which --json shows)", hidden));
    for (std::size_t i = hidden; i < lines.size(); ++i) add(std::exchange(label, ""), lines[i]);
  }

  const std::string& text() const { return text_; }

 private:
  static constexpr std::size_t kLabelWidth = 12;
  std::string text_;
};

void show_code(const Json& overview, Screen& screen) {
  const std::string commit = text_field(overview, "git_commit");
  std::vector<std::string> parts = {
      commit.empty() ? "no git commit was recorded"
                     : "git commit " + core::replace_all(commit, "-dirty", " with uncommitted changes")};
  if (const std::string snapshot = text_field(overview, "snapshot"); !snapshot.empty())
    parts.push_back("snapshot " + snapshot + (fs::exists(snapshot) ? "" : " (gone)"));
  for (const auto& [name, version] : overview["versions"].items())
    parts.push_back(name + " " + version.get<std::string>());
  screen.add_list("code", parts, 3);
  std::vector<std::string> changed;
  for (const std::string file : overview["changed_code"]) {
    const Path inside = Path(file).lexically_relative(text_field(overview, "directory"));
    changed.push_back((changed.empty() ? "changed or removed since: " : "") +
                      (core::stays_inside(inside) ? inside.string() : file));
  }
  screen.add_list("", changed, 1);
}

void show_attempts(const Json& overview, Screen& screen) {
  std::vector<std::string> lines;
  for (const Json& attempt : overview["attempts"]) {
    const std::string job = text_field(attempt, "job_id");
    const std::string reason = text_field(attempt, "reason");
    lines.push_back(fmt::format(
        "{}: {}{}, {} on {}, from step {}: {:.60}{}", lines.size() + 1, text_field(attempt, "started"),
        job.empty() ? "" : ", job " + job, duration(attempt["seconds"]),
        attempt["gpus"] > 0 ? core::counted(attempt["gpus"], "GPU") : core::counted(attempt["ranks"], "CPU rank"),
        attempt["from_step"].dump(), reason.empty() ? "finished" : reason, reason.size() > 60 ? "..." : ""));
  }
  screen.add_last("attempts", lines.empty() ? std::vector<std::string>{"none"} : lines, 4);
  const Json& error = overview["last_error"];
  if (error.is_null()) return screen.add("last error", "none");
  screen.add("last error",
             fmt::format("{}{:.1000}", error["attempt"].is_null() ? "" : "in attempt " + error["attempt"].dump() + ": ",
                         text_field(error, "text")));
  screen.add("", "see: gputrain logs " + core::shell_quote(text_field(overview, "run_dir")));
}

void show_fits(const Json& fits, Screen& screen) {
  std::vector<std::string> best;
  std::vector<std::string> saved;
  for (const Json& fit : fits) {
    const std::string prefix =
        fits.size() > 1 || fit["name"] != runs::kTopFit ? "fit " + text_field(fit, "name") + ": " : "";
    const Json& value = fit["best"];
    best.push_back(prefix + (value.is_null() ? "no metric whose name says what is better"
                                             : fmt::format("{} {:.6g} at step {}", text_field(value, "metric"),
                                                           value["value"].get<double>(), value["step"].dump())));
    if (!fit["checkpoints"].empty())
      saved.push_back(fmt::format("{}{}, the newest of step {}", prefix,
                                  core::counted(std::ssize(fit["checkpoints"]), "checkpoint"),
                                  fit["checkpoints"].back().dump()));
  }
  screen.add_last("best", best, 5);
  screen.add_list("saved", saved, 1);
}

}  // namespace

Json run_overview(const runs::RunDirectory& run, const Environment& environment) {
  slurm::QueueCache queue(environment, false);
  const RunState now = observe_runs({run}, queue).at(0);
  const Json description = run.description();
  Json overview = {{"run_dir", run.path().string()},
                   {"state", now.recorded.exists || now.may_go_on ? name_of(now.state) : "unknown"},
                   {"reason", now.recorded.exists ? now.reason : "it has no status"},
                   {"step", now.recorded.step},
                   {"total_steps", now.recorded.total_steps},
                   {"mirror", text_or_null(now.recorded.mirror.destination)},
                   {"versions", formats::object_field(description, "versions")},
                   {"changed_code", changed_code(description)},
                   {"fits", overview_of_fits(run)}};
  for (const char* key : {"command", "earlier_commands", "directory", "git_commit", "created"})
    overview[key] = description.value(key, Json());
  if (description.contains("launcher_version"))
    overview["versions"].emplace("gputrain", description["launcher_version"]);
  // Those of the fit that the steps are of.
  const auto current =
      std::ranges::find(overview["fits"], now.recorded.fit, [](const Json& fit) { return text_field(fit, "name"); });
  const Json fit = current == overview["fits"].end() ? overview["fits"][0] : *current;
  overview.update({{"settings", fit["settings"]}, {"best", fit["best"]}});
  add_start(run, overview);
  add_attempts(run, now, overview);
  if (!now.recorded.exists) overview["last_error"] = nullptr;
  add_files(run, overview);
  return overview;
}

std::string overview_text(const Json& overview) {
  Screen screen;
  const std::string reason = overview["state"] == "failed" ? "" : text_field(overview, "reason");
  screen.add("run", overview["run_dir"]);
  screen.add("state", fmt::format("{}, at step {}{}{}", text_field(overview, "state"), overview["step"].dump(),
                                  overview["total_steps"] > 0 ? " of " + overview["total_steps"].dump() : "",
                                  reason.empty() ? "" : ": " + reason));
  screen.add("command", overview["command"].is_null() ? "not recorded" : core::shell_join(overview["command"]));
  std::vector<std::string> lines;
  for (const Json& earlier : overview["earlier_commands"])
    lines.push_back(
        fmt::format("until step {}: {}", earlier["until_step"].dump(), core::shell_join(earlier["command"])));
  screen.add_last("", lines, 2);
  if (!overview["directory"].is_null()) screen.add("folder", overview["directory"]);
  if (!overview["options"].empty())
    screen.add("started by", fmt::format("gputrain {} {}", text_field(overview, "started_with"),
                                         core::shell_join(overview["options"])));
  show_code(overview, screen);
  lines.clear();
  for (const auto& [name, value] : overview["settings"].items()) {
    if (value != "")
      lines.push_back(fmt::format("{}={:.60}", name, value.is_string() ? value.get<std::string>() : value.dump()));
  }
  screen.add_list("settings", lines.empty() ? std::vector<std::string>{"only those in the command"} : lines, 6);
  show_attempts(overview, screen);
  show_fits(overview["fits"], screen);
  lines.clear();
  for (const Json& file : overview["files"])
    lines.push_back(text_field(file, "name") + " " + core::format_bytes(file["bytes"]));
  lines.insert(lines.begin(), core::format_bytes(overview["bytes"]) + " in all");
  screen.add_list("files", lines, 3);
  if (!overview["mirror"].is_null()) screen.add("mirror", overview["mirror"]);
  return screen.text();
}

}  // namespace gputrain::insight
