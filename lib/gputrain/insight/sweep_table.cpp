#include "gputrain/insight/sweep_table.h"

#include <cmath>
#include <fmt/format.h>

#include "gputrain/core/text.h"
#include "gputrain/insight/status/run_state.h"
#include "gputrain/insight/wording.h"
#include "gputrain/runs/metrics.h"

namespace gputrain::insight {

namespace {

// Enough to find the one that was meant, in a message that fits a screen.
constexpr std::size_t kMaxNamesListed = 60;

std::string name_in_row(const Json& row) { return Path(formats::text_field(row, "run_dir")).filename(); }

std::string state_in_row(const Json& row) {
  return row["state"] == "stopped" && row.contains("dropped_after") ? "dropped" : row["state"];
}

/// A spreadsheet takes text that starts with one of = + - @ for a formula, unless an apostrophe stands before it.
std::string csv_field(std::string text) {
  const std::string_view start = core::trim(text);
  if (start.find_first_of("=+-@") == 0 && !core::parse_number(text)) text.insert(0, "'");
  if (text.find_first_of(",;\t\"\r\n") == std::string::npos) return text;
  return '"' + core::replace_all(text, "\"", "\"\"") + '"';
}

std::string csv_line(std::vector<std::string> fields) {
  std::ranges::transform(fields, fields.begin(), csv_field);
  return core::join(fields, ",") + "\n";
}

}  // namespace

SweepTable::SweepTable(const std::vector<sweep::Record>& records, std::optional<runs::MetricGoal> goal,
                       slurm::QueueCache* queue)
    : goal_(std::move(goal)) {
  std::vector<Json> rows;
  std::vector<runs::RunDirectory> unended;
  std::vector<std::size_t> places;
  for (const sweep::Record& record : records) {
    const Json& row = rows.emplace_back(read_row(record));
    if (queue == nullptr || (row["state"] != "running" && row["state"] != "queued")) continue;
    unended.emplace_back(record.directory);
    places.push_back(rows.size() - 1);
  }
  const auto states = unended.empty() ? std::vector<RunState>{} : observe_runs(unended, *queue);
  for (std::size_t i = 0; i < states.size(); ++i) rows[places[i]]["state"] = name_of(states[i].state);
  std::ranges::stable_sort(rows, {}, [&](const Json& row) {
    if (goal_) return std::tuple(row.contains("best") ? -goal_->score(row["best"]) : HUGE_VAL, 0.0, 0.0);
    return std::tuple(-formats::field(row, "best_val_accuracy", -1.0), formats::field(row, "val_loss", HUGE_VAL),
                      formats::field(row, "loss", HUGE_VAL));
  });
  rows_ = rows;
}

Json SweepTable::read_row(const sweep::Record& record) {
  const runs::RunDirectory run(record.directory);
  const runs::Status status = run.status();
  Json row = {{"run_dir", run.path().string()},
              {"settings", std::map(record.settings.begin(), record.settings.end())},
              {"state", status.exists ? name_of(status.state) : "not started"},
              {"step", status.step}};
  if (record.dropped_after > 0) row["dropped_after"] = record.dropped_after;
  if (goal_) row["metric"] = goal_->text();
  for (const auto& [name, value] : record.settings) {
    if (std::ranges::count(setting_names_, name) == 0) setting_names_.push_back(name);
    shows_settings_ |= name_in_row(row).find(value) == std::string::npos;
  }
  runs::read_metrics(run, [&](const runs::MetricsLine& line) {
    // A run that has diverged must not show, or be ranked by, its last good value as if it had ended there.
    for (const std::string& name : line.not_finite()) {
      if (name == "loss" || name == "val_loss" || name == "val_accuracy") row.erase(name);
      if (goal_ && name == goal_->name) row.erase("last");
    }
    for (const auto& [name, value] : line.numbers()) {
      if (name != "step" && name != "time" && !logged_.contains(name)) logged_.insert(name);
      if (name == "loss" || name == "val_loss" || name == "val_accuracy") row[name] = value;
      if (name == "val_accuracy")
        row["best_val_accuracy"] = std::max(formats::field(row, "best_val_accuracy", 0.0), value);
      if (!goal_ || name != goal_->name) continue;
      row["last"] = value;
      if (row.contains("best") && goal_->score(value) <= goal_->score(row["best"])) continue;
      row["best"] = value;
      row["best_step"] = std::llround(line.step());
    }
  });
  return row;
}

std::vector<std::pair<std::string, std::string>> SweepTable::columns() const {
  if (!goal_)
    return {
        {"loss", "LOSS"}, {"val_loss", "VAL LOSS"}, {"val_accuracy", "VAL ACCURACY"}, {"best_val_accuracy", "BEST"}};
  return {{"last", "LAST"}, {"best", (goal_->is_max ? "HIGHEST " : "LOWEST ") + goal_->name}, {"best_step", "AT STEP"}};
}

std::vector<std::vector<std::string>> SweepTable::cells() const {
  const auto shown = [&](const Json& value) {
    if (!value.is_number_float()) return value.is_null() ? "-" : value.dump();
    // Four decimals would make small errors all look alike.
    const double number = value;
    return goal_ && number != 0 && std::abs(number) < 0.01 ? fmt::format("{:.3e}", number)
                                                           : fmt::format("{:.4f}", number);
  };
  std::vector<std::vector<std::string>> table = {{"RUN", "STATE", "STEP"}};
  for (const auto& [key, heading] : columns()) table[0].push_back(printable(heading));
  if (shows_settings_) table[0].emplace_back("SETTINGS");
  for (const Json& row : rows_) {
    table.push_back({printable(name_in_row(row)), state_in_row(row), row["step"].dump()});
    for (const auto& [key, heading] : columns()) table.back().push_back(shown(row.value(key, Json())));
    sweep::Settings settings;
    for (const auto& [name, value] : row["settings"].items()) settings.emplace_back(name, value);
    if (shows_settings_) table.back().push_back(printable(sweep::describe(settings)));
  }
  return table;
}

std::string SweepTable::csv() const {
  std::vector<std::string> heading = {"run", "state", "step"};
  for (const auto& [key, unused] : columns()) heading.push_back(goal_ ? key + " " + goal_->name : key);
  for (const std::string& name : setting_names_)
    heading.push_back(std::ranges::count(heading, name) > 0 ? "setting " + name : name);
  std::string text = csv_line(heading);
  for (const Json& row : rows_) {
    std::vector<std::string> fields = {name_in_row(row), state_in_row(row), row["step"].dump()};
    for (const auto& [key, unused] : columns()) fields.push_back(row.contains(key) ? row[key].dump() : "");
    for (const std::string& name : setting_names_) fields.push_back(formats::text_field(row["settings"], name));
    text += csv_line(fields);
  }
  return text;
}

std::optional<Error> SweepTable::missing_metric() const {
  const auto is_logged = [&](const std::string& name) { return logged_.contains(name); };
  if (goal_ ? is_logged(goal_->name)
            : logged_.empty() || is_logged("loss") || is_logged("val_loss") || is_logged("val_accuracy"))
    return std::nullopt;
  if (logged_.empty()) {
    if (std::ranges::none_of(rows_, [](const Json& row) { return row["state"] == "finished"; })) return std::nullopt;
    return InputError(fmt::format("no run has logged {:.80}, or any other metric", goal_->name),
                      "let the program log it, as with gputrain.log(step, **metrics)");
  }
  std::vector<std::string> names;
  std::ranges::transform(logged_, std::back_inserter(names), printable);
  const std::string guess = goal_ ? core::did_you_mean(goal_->name, names) : "";
  if (names.size() > kMaxNamesListed) {
    names.resize(kMaxNamesListed);
    names.emplace_back("...");
  }
  return InputError(fmt::format("no run has logged {:.80}", goal_ ? goal_->name : "loss, val_loss or val_accuracy"),
                    fmt::format("{}give --metric one of: {}", guess, core::join(names, ", ")));
}

}  // namespace gputrain::insight
