#include "gputrain/launch/sweep/folder.h"

#include <algorithm>
#include <fmt/format.h>
#include <regex>
#include <set>

#include "gputrain/core/error.h"
#include "gputrain/core/random.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::sweep {

namespace {

constexpr int kSweepFormat = 1;
constexpr const char* kRecordFile = "sweep.json";
constexpr const char* kRankingFile = "ranking.json";
constexpr const char* kStopFile = ".sweep-stop";

// A record is not synced, so a power cut may leave it empty.
Json read_versioned(const Path& file) {
  Json object = formats::object_or_empty(core::try_read_file(file).value_or(""));
  if (object.value("format_version", Json(0)) > kSweepFormat) {
    throw InputError(
        fmt::format("{} was written by a later gputrain (format {})", file.string(), object["format_version"].dump()),
        "load that release, or a newer one");
  }
  return object;
}

// In "opt=adam_w_lr=1" nothing shows where the first value ends. A number has no underscore.
Settings settings_in(const std::string& name) {
  static const std::regex shortened(".*-[0-9a-f]{8}");
  const auto pieces = core::split(name, '=');
  if (pieces.size() < 2 || std::regex_match(name, shortened)) return {};
  Settings settings = {{pieces.front(), pieces.back()}};
  for (std::size_t i = 1; i + 1 < pieces.size(); ++i) {
    const std::size_t end = pieces[i].find('_');
    const std::string value = pieces[i].substr(0, end);
    if (end == std::string::npos || (end != pieces[i].rfind('_') && !core::parse_number(value))) return {};
    settings.back().second = value;
    settings.emplace_back(pieces[i].substr(end + 1), pieces.back());
  }
  return settings;
}

std::vector<Path> entries_of(const Path& folder) {
  std::error_code missing;
  const std::filesystem::directory_iterator entries(folder, missing);
  return {begin(entries), end(entries)};
}

bool has_finished(const Path& directory) {
  return runs::RunDirectory(directory).status().state == runs::State::finished;
}

}  // namespace

std::string run_name(const Settings& settings, char equals_sign) {
  std::set<std::string> pieces;
  for (const auto& [name, value] : settings) pieces.insert(name + "=" + value);
  const std::string full = core::join({pieces.begin(), pieces.end()}, "_");
  std::string safe = full.substr(0, 100);
  std::erase_if(safe, [](unsigned char c) {
    return std::isalnum(c) == 0 && std::string_view("=_-.+").find(static_cast<char>(c)) == std::string_view::npos;
  });
  if (safe != full) safe += "-" + formats::checksum_of(full).substr(0, 8);
  std::ranges::replace(safe, '=', equals_sign);
  return safe;
}

Record read_record(const Path& directory) {
  const Json object = read_versioned(directory / kRecordFile);
  try {
    return {directory,
            object.contains("settings") ? object["settings"].get<Settings>() : settings_in(directory.filename()),
            formats::text_field(object, "command_xxh128"), formats::count_field(object, "dropped_after")};
  } catch (const Json::exception&) {
    throw InputError((directory / kRecordFile).string() + " is damaged", "delete it, and start the sweep again");
  }
}

void write_record(const Record& record) {
  Json object = {
      {"format_version", kSweepFormat}, {"command_xxh128", record.command_checksum}, {"settings", Json::array()}};
  for (const auto& [name, value] : record.settings) object["settings"].push_back(Json::array({name, value}));
  if (record.dropped_after > 0) object["dropped_after"] = record.dropped_after;
  core::replace_file(record.directory / kRecordFile, formats::to_text(object) + "\n", core::Durability::cached);
}

std::vector<Record> read_records(const Path& folder) {
  auto directories = entries_of(core::absolute_path(folder));
  std::erase_if(directories, std::not_fn(is_sweep_run));
  std::ranges::sort(directories, {}, [](const Path& path) { return std::pair(path.native().size(), path); });
  std::vector<Record> records;
  std::ranges::transform(directories, std::back_inserter(records), read_record);
  return records;
}

bool Run::is_done() const {
  return has_finished(record.directory) && read_record(record.directory).command_checksum == record.command_checksum;
}

void Run::prepare() const {
  core::make_directories(record.directory);
  Record now = record;
  if (has_finished(record.directory)) now.command_checksum = read_record(record.directory).command_checksum;
  write_record(now);
}

bool is_sweep_run(const Path& directory) {
  std::error_code closed;
  return std::filesystem::exists(directory / kRecordFile, closed);
}

bool is_sweep_folder(const Path& folder) { return std::ranges::any_of(entries_of(folder), is_sweep_run); }

std::optional<runs::MetricGoal> read_goal(const Path& folder) {
  const Json metric = read_versioned(folder / kRankingFile).value("metric", Json());
  if (!metric.is_string()) return std::nullopt;
  return runs::parse_goal(metric, "the metric in " + (folder / kRankingFile).string());
}

void write_goal(const Path& folder, const runs::MetricGoal& goal) {
  core::replace_file(folder / kRankingFile,
                     formats::to_text({{"format_version", kSweepFormat}, {"metric", goal.text()}}) + "\n");
}

core::FileLock lock_sweep(const Path& folder, const std::vector<Run>& runs) {
  std::string names;
  for (const Run& run : runs) names += run.record.directory.filename().string() + "/";
  auto lock =
      core::FileLock::acquire(folder / fmt::format(".sweep-{:.12}.lock", formats::checksum_of(names)), Seconds(1));
  if (!lock) {
    throw InputError("this sweep is already running in " + folder.string(),
                     "look at it with `gputrain status`, or end it with `gputrain stop`");
  }
  return std::move(*lock);
}

bool is_running(const Path& folder) {
  return std::ranges::any_of(entries_of(folder), [](const Path& file) {
    return file.filename().string().starts_with(".sweep-") && core::FileLock::is_held(file);
  });
}

void request_stop(const Path& folder) {
  core::replace_file(folder / kStopFile, core::random_hex(8), core::Durability::cached);
}

std::string last_stop_request(const Path& folder) { return core::try_read_file(folder / kStopFile).value_or(""); }

}  // namespace gputrain::sweep
