#include "gputrain/runs/checkpoints.h"

#include <algorithm>
#include <fmt/format.h>

#include "gputrain/core/log.h"
#include "gputrain/core/random.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/runs/metrics.h"

namespace gputrain::runs {

namespace {

namespace fs = std::filesystem;

constexpr std::string_view kManifest = "manifest.json";
constexpr std::string_view kPartial = ".partial-";

// The first line holds the checksum of all later bytes, so damage to the manifest shows as well.
std::string first_line(std::string_view rest) {
  return fmt::format("{{\"manifest_xxh128\": \"{}\",\n", formats::checksum_of(rest));
}

std::string manifest_text(const Json& manifest) {
  const std::string rest = formats::to_text(manifest, 2).substr(2) + "\n";
  return first_line(rest) + rest;
}

std::optional<Json> parse_manifest(std::string_view text) {
  if (!text.starts_with(first_line(text.substr(text.find('\n') + 1)))) return std::nullopt;
  return Json::parse(text);
}

// Renaming first means that a crash in mid-removal leaves no half checkpoint under a valid name.
void remove_checkpoint(const Path& path) {
  const Path doomed = path.parent_path() / (std::string(kPartial) + core::random_hex(4));
  core::rename_path(path, doomed);
  core::try_remove(doomed);
}

// What a link points to may change or go, and is not on the machine that restores the run.
void replace_links(const Path& folder) {
  std::vector<Path> links;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_symlink()) links.push_back(entry.path());
  }
  for (const Path& link : links) {
    std::error_code broken;
    const Path target = fs::canonical(link, broken);
    if (broken || core::stays_inside(fs::canonical(link.parent_path()).lexically_relative(target))) {
      throw InputError(
          "the link " + link.filename().string() + " in the checkpoint leads nowhere, or to a folder around it",
          "write the file itself into the checkpoint");
    }
    fs::remove(link);
    fs::copy(target, link, fs::copy_options::recursive);
  }
}

}  // namespace

std::string checkpoint_name(std::int64_t step) { return fmt::format("step-{:08}", step); }

std::vector<Checkpoint> list_checkpoints(const RunDirectory& run) {
  std::vector<Checkpoint> found;
  if (!fs::exists(run.checkpoints())) return found;
  for (const auto& entry : fs::directory_iterator(run.checkpoints())) {
    const std::string name = entry.path().filename();
    const auto step = name.starts_with("step-") ? core::parse_integer(name.substr(5)) : std::nullopt;
    if (step && name == checkpoint_name(*step)) found.push_back({*step, entry.path(), {}});
  }
  std::ranges::sort(found, {}, &Checkpoint::step);
  return found;
}

std::int64_t newest_step(const RunDirectory& run) {
  const auto all = list_checkpoints(run);
  return all.empty() ? 0 : all.back().step;
}

std::optional<Json> read_manifest(const Checkpoint& checkpoint) {
  return parse_manifest(core::try_read_file(checkpoint.path / kManifest).value_or(""));
}

std::optional<std::string> verify(Checkpoint& checkpoint) {
  if (!fs::exists(checkpoint.path / kManifest)) return fmt::format("{} is missing", kManifest);
  auto intact = parse_manifest(core::read_file(checkpoint.path / kManifest));
  if (!intact) return fmt::format("{} is damaged", kManifest);
  Json& manifest = *intact;
  if (formats::count_field(manifest, "format_version") > kCheckpointFormat) {
    throw InputError(checkpoint.path.string() + " was written by a later gputrain",
                     "load that release, or a newer one");
  }
  if (formats::field(manifest, "step", std::int64_t{-1}) != checkpoint.step)
    return "its manifest is that of another step";
  for (const auto& [name, expected] : manifest.at("files").items()) {
    const Path file = checkpoint.path / name;
    if (!core::stays_inside(name) || !fs::exists(file)) return name + " is missing";
    if (fs::file_size(file) != expected.at("bytes"))
      return fmt::format("{} has {} bytes, not {}", name, fs::file_size(file), expected.at("bytes").dump());
    if (formats::checksum_of_file(file) != formats::text_field(expected, "xxh128"))
      return name + " does not match its checksum";
  }
  checkpoint.manifest = std::move(manifest);
  return std::nullopt;
}

void set_aside(const Checkpoint& checkpoint) {
  core::rename_path(checkpoint.path,
                    checkpoint.path.parent_path() /
                        fmt::format("damaged-{}-{}", checkpoint_name(checkpoint.step), core::random_hex(2)));
}

bool is_set_aside(const Path& entry) {
  const std::string name = entry.filename();
  return name.starts_with("damaged-step-") || name.starts_with("rewound-to-") || name.starts_with(kPartial);
}

std::optional<Checkpoint> checkpoint_to_resume(const RunDirectory& run) {
  std::vector<Checkpoint> all = list_checkpoints(run);
  std::vector<std::string> faults;
  for (auto candidate = all.rbegin(); candidate != all.rend(); ++candidate) {
    if (const auto damage = verify(*candidate)) {
      faults.push_back(fmt::format("{}: {}", checkpoint_name(candidate->step), *damage));
      continue;
    }
    std::for_each(all.rbegin(), candidate, set_aside);
    if (!faults.empty()) {
      core::log_warning(fmt::format("falling back to {}, because of a damaged checkpoint ({})",
                                    checkpoint_name(candidate->step), core::join(faults, "; ")),
                        "what is damaged is kept as damaged-step-* in " + run.checkpoints().string());
    }
    return *candidate;
  }
  const std::string remedy =
      "restore them from a mirror or a backup, or start afresh with another --run-dir; nothing was changed";
  if (!all.empty()) {
    throw InputError(
        fmt::format("every checkpoint in {} is damaged ({})", run.checkpoints().string(), core::join(faults, "; ")),
        remedy);
  }
  if (run.status().checkpoint_step > 0 || fs::exists(run.final_weights())) {
    throw InputError(run.path().string() + " holds the results of earlier training, but its checkpoints are gone",
                     remedy);
  }
  return std::nullopt;
}

Path begin_checkpoint(const RunDirectory& run) {
  run.require_writer();
  Path partial = run.checkpoints() / (std::string(kPartial) + core::random_hex(4));
  core::make_directories(partial);
  return partial;
}

void remove_partial_files(const RunDirectory& run) {
  run.require_writer();
  std::error_code missing;
  for (const Path& folder : {run.path(), run.checkpoints()}) {
    for (const auto& entry : fs::directory_iterator(folder, missing)) {
      const std::string name = entry.path().filename();
      // The launcher may be replacing one of the JSON files at this moment.
      if (name.starts_with(kPartial) && !name.ends_with(".json")) core::try_remove(entry.path());
    }
  }
}

void commit_checkpoint(const RunDirectory& run, const Path& partial, std::int64_t step, const Json& state,
                       std::optional<Losses> losses, const Json& known) {
  run.require_writer();
  if (fs::exists(partial / kManifest))
    throw InputError("a checkpoint cannot hold a file of its own named manifest.json", "give it another name");
  replace_links(partial);
  Json files = Json::object();
  for (const auto& entry : fs::recursive_directory_iterator(partial)) {
    if (entry.is_directory()) {
      core::sync_directory(entry.path());
      continue;
    }
    const std::string name = entry.path().lexically_relative(partial);
    if (Json::parse(formats::to_text(Json(name))) != name || !entry.is_regular_file()) {
      throw InputError(fmt::format("a checkpoint cannot hold {}", formats::to_text(Json(name))),
                       "it takes files and folders whose names are UTF-8");
    }
    core::sync_file(entry.path());
    files[name] = known.contains(name)
                      ? known[name]
                      : Json{{"bytes", entry.file_size()}, {"xxh128", formats::checksum_of_file(entry.path())}};
  }
  if (files.empty()) throw InputError("the checkpoint has no files", "write them into the folder that you were given");
  sync_metrics(run);
  Json manifest = {{"format_version", kCheckpointFormat},
                   {"step", step},
                   {"files", files},
                   {"state", state},
                   {"saved", core::format_date(core::wall_time())}};
  auto record = newest_loss_record(run);
  const bool had_diverged = record && record->diverged;
  if (losses) record = next_record(record, newest_step(run), *losses);
  if (record && record->diverged && !had_diverged) {
    core::log_warning(fmt::format("the loss has blown up: its mean before step {} is {:.3g}, and it was about {:.3g}",
                                  step, losses->mean, record->usual),
                      fmt::format("if it does not come down, stop the run, use `gputrain checkpoints {} --rewind {}`, "
                                  "and lower the learning rate",
                                  core::shell_quote(run.path().string()), record->sound_step));
  }
  if (record) manifest["loss"] = *record;
  core::replace_file(partial / kManifest, manifest_text(manifest));
  const Path final = run.checkpoints() / checkpoint_name(step);
  run.require_writer();  // again, since reading the files may have taken long
  if (fs::exists(final)) remove_checkpoint(final);
  core::rename_path(partial, final);
  core::sync_directory(run.checkpoints());
  core::sync_directory(run.path());
  run.update_status([&](Status& status) {
    status.checkpoint_step = step;
    status.checkpoint_time = core::wall_time();
  });
}

std::optional<LossRecord> loss_record_of(const Checkpoint& checkpoint) {
  const Json manifest = read_manifest(checkpoint).value_or(Json::object());
  return manifest.contains("loss") ? std::optional(manifest["loss"].get<LossRecord>()) : std::nullopt;
}

std::optional<LossRecord> newest_loss_record(const RunDirectory& run) {
  const auto all = list_checkpoints(run);
  return all.empty() ? std::nullopt : loss_record_of(all.back());
}

std::vector<std::int64_t> steps_to_delete(std::vector<std::int64_t> steps, int keep, std::optional<std::int64_t> best) {
  steps.resize(steps.size() - std::min(steps.size(), static_cast<std::size_t>(std::max(keep, 2))));
  std::erase(steps, best.value_or(-1));
  return steps;
}

void prune_checkpoints(const RunDirectory& run, int keep, std::optional<std::int64_t> best) {
  run.require_writer();
  std::vector<std::int64_t> steps;
  for (const Checkpoint& checkpoint : list_checkpoints(run)) steps.push_back(checkpoint.step);
  const auto record = newest_loss_record(run);
  for (const std::int64_t step : steps_to_delete(steps, keep, best)) {
    if (!record || step != record->sound_step) remove_checkpoint(run.checkpoints() / checkpoint_name(step));
  }
}

}  // namespace gputrain::runs
