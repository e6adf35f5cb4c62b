#include <fmt/format.h>
#include <thread>
#include <unistd.h>

#include "command.h"
#include "gputrain/core/text.h"
#include "gputrain/insight/status/run_lookup.h"
#include "gputrain/insight/status/run_state.h"
#include "gputrain/insight/wording.h"
#include "gputrain/launch/sweep/folder.h"
#include "gputrain/runs/checkpoints.h"
#include "gputrain/runs/fits.h"
#include "gputrain/runs/registry.h"

namespace gputrain::app {

namespace {

constexpr std::ptrdiff_t kEndedShown = 20;

Json describe_fits(const std::vector<runs::FitDirectory>& fits) {
  Json rows = Json::array();
  for (const auto& [name, fit] : fits) {
    const std::int64_t saved = runs::newest_step(fit);
    rows.push_back(
        {{"name", name}, {"run_dir", fit.path().string()}, {"checkpoint_step", saved > 0 ? Json(saved) : Json()}});
  }
  return rows;
}

std::string reason_of(const runs::RunDirectory& run, const insight::RunState& now) {
  if (now.state != runs::State::finished || !now.reason.empty()) return now.reason;
  const Json description =
      formats::object_or_empty(core::try_read_file(run.fit(now.recorded.fit).path() / "run.json").value_or(""));
  const std::string why = formats::text_field(formats::object_field(description, "finished_early"), "reason");
  return why.empty() ? "" : "early, because " + why;
}

Json describe_run(const runs::RunDirectory& run, const std::string& name, const insight::RunState& now) {
  const Json recorded = json_of(now.recorded);
  Json row = {{"name", name},
              {"run_dir", run.path().string()},
              {"state", name_of(now.state)},
              {"reason", reason_of(run, now)},
              {"seconds_left", nullptr}};
  for (const char* key : {"step", "total_steps", "job_id", "host", "checkpoint_time", "mirror"})
    row[key] = recorded.value(key, Json());
  if (sweep::is_sweep_run(run.path())) row["sweep"] = run.path().parent_path().string();
  std::int64_t saved = 0;
  std::int64_t saved_in_all = 0;
  try {
    saved = runs::newest_step(run.fit(now.recorded.fit));
    saved_in_all = runs::saved_steps(run);
    if (std::filesystem::exists(run.fits())) {
      row["fit"] = now.recorded.fit.empty() ? runs::kTopFit : now.recorded.fit;
      row["fits"] = describe_fits(runs::list_fits(run));
    }
  } catch (const std::filesystem::filesystem_error& error) {
    row["reason"] = fmt::format("{}{}its checkpoints cannot be listed: {}", now.reason, now.reason.empty() ? "" : "; ",
                                error.code().message());
  }
  row["checkpoint_step"] = saved > 0 ? Json(saved) : Json();
  const double left = static_cast<double>(now.recorded.total_steps - now.recorded.step) * now.recorded.step_seconds;
  if (now.may_go_on && left > 0) row["seconds_left"] = left;
  if (now.recorded.has_mirror())
    row["mirror"]["steps_behind"] = std::max<std::int64_t>(saved_in_all - now.recorded.mirror.step, 0);
  return row;
}

std::vector<std::string> cells(const Json& row) {
  const std::int64_t step = row["step"];
  const std::int64_t total = formats::count_field(row, "total_steps");
  std::string saved = row["checkpoint_step"].is_null() ? "-" : "step " + row["checkpoint_step"].dump();
  if (saved != "-" && !row["checkpoint_time"].is_null())
    saved += fmt::format(", {} ago", insight::duration(core::wall_time() - row["checkpoint_time"].get<double>()));
  const Json mirror = formats::object_field(row, "mirror");
  const std::int64_t behind = formats::count_field(mirror, "steps_behind");
  std::string lag = mirror.empty() ? "-" : behind > 0 ? core::counted(behind, "step") + " behind" : "up to date";
  if (mirror.contains("error")) lag += ", failing";
  const std::string fit = row.contains("fit") ? "fit " + insight::printable(row["fit"]) + ": " : "";
  return {insight::printable(row["name"]),
          row["state"],
          formats::field(row, "job_id", std::string("-")),
          fit + (total > 0 ? fmt::format("{}/{} {}%", step, total, 100 * step / total) : std::to_string(step)),
          row["seconds_left"].is_null() ? "-" : insight::duration(row["seconds_left"]),
          saved,
          lag,
          insight::printable(row["reason"])};
}

std::string sweep_heading(const Path& folder, const Json& runs) {
  std::map<std::string, int> counts;
  for (const Json& run : runs) {
    if (run.value("sweep", "") == folder) ++counts[run["state"]];
  }
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
    if (sweep::is_sweep_run(entry.path()) && !std::filesystem::exists(entry.path() / "run.json", missing))
      ++counts["not started"];
  }
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [state, count] : counts) parts.push_back(fmt::format("{} {}", count, state));
  return fmt::format("sweep {}: {}\n", insight::printable(folder), core::join(parts, ", "));
}

std::string table_of_runs(const Json& runs, const std::vector<insight::RunState>& states, bool all) {
  if (runs.empty()) return "no runs yet; start one with `gputrain run` or `gputrain submit`\n";
  const auto has_ended = [](const insight::RunState& run) { return runs::has_ended(run.state); };
  const std::ptrdiff_t hidden =
      all ? 0 : std::max<std::ptrdiff_t>(std::ranges::count_if(states, has_ended) - kEndedShown, 0);
  // The runs that belong to no sweep come first, and then each sweep's under its heading.
  std::vector<Path> sweeps = {""};
  std::map<Path, std::vector<std::vector<std::string>>> groups;
  std::ptrdiff_t ended = 0;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    if (has_ended(states[i]) && ++ended <= hidden) continue;
    const Path folder = runs[i].value("sweep", "");
    if (!folder.empty() && !groups.contains(folder)) sweeps.push_back(folder);
    auto& row = groups[folder].emplace_back(cells(runs[i]));
    if (!folder.empty()) row[0] = "  " + insight::printable(Path(runs[i].value("run_dir", "")).filename());
  }
  std::vector<std::vector<std::string>> rows = {{"RUN", "STATE", "JOB", "STEP", "LEFT", "CHECKPOINT", "MIRROR", "WHY"}};
  for (const Path& folder : sweeps) std::ranges::copy(groups[folder], std::back_inserter(rows));
  const auto lines = core::split(core::format_table(rows), '\n');
  auto line = lines.begin();
  std::string text = *line++ + "\n";
  for (const Path& folder : sweeps) {
    if (!folder.empty()) text += sweep_heading(folder, runs);
    for (std::size_t i = 0; i < groups[folder].size(); ++i) text += *line++ + "\n";
  }
  return text + (hidden > 0 ? fmt::format("and {} that ended earlier, which --all shows\n", hidden) : "");
}

int show_status(cli::Arguments& arguments, const Environment& environment) {
  const bool watches = arguments.flag("watch");
  const bool redraw =
      watches && !arguments.flag("json") && ::isatty(STDOUT_FILENO) != 0 && environment.text("TERM") != "dumb";
  const bool named = !arguments.rest().empty();
  slurm::QueueCache queue(environment, watches);
  while (true) {
    const auto runs = named ? insight::find_runs(arguments.rest(), environment) : runs::remembered_runs(environment);
    const auto states = insight::observe_runs(runs, queue);
    const auto names = insight::short_names(runs);
    Json rows = Json::array();
    for (std::size_t i = 0; i < runs.size(); ++i) rows.push_back(describe_run(runs[i], names[i], states[i]));
    fmt::print("{}{}", redraw ? "\x1b[H\x1b[J" : "",
               arguments.flag("json") ? formats::to_text(rows) + "\n"
                                      : table_of_runs(rows, states, named || arguments.flag("all")));
    if (std::fflush(stdout) != 0 || !watches) return 0;
    std::this_thread::sleep_for(std::chrono::seconds(2));
  }
}

}  // namespace

Subcommand status_command() {
  return {{.command = "gputrain status",
           .synopsis = "[--watch] [--all] [--json] [RUN...]",
           .summary = "List your runs, with their progress and why they wait or have ended.\n"
                      "RUN is a run's directory, that directory's name, its job id, or a folder of runs.",
           .options = {{"watch", "", "show them again every two seconds; Slurm is asked at most every 30"},
                       {"all", "", "show every run that has ended, and not only the last 20"},
                       kJsonOption},
           .examples = {"gputrain status", "gputrain status --watch runs/sweep"},
           .rest = cli::Usage::Rest::words},
          show_status};
}

}  // namespace gputrain::app
