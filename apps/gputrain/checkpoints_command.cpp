#include "command.h"
#include "gputrain/core/error.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/insight/status/run_lookup.h"
#include "gputrain/runs/fits.h"
#include "gputrain/runs/rewind.h"

namespace gputrain::app {

namespace {

using FitCheckpoints = std::vector<std::pair<std::string, runs::Checkpoint>>;

FitCheckpoints checkpoints_of(const std::vector<runs::FitDirectory>& fits) {
  FitCheckpoints all;
  for (const auto& [name, fit] : fits) {
    for (const runs::Checkpoint& checkpoint : runs::list_checkpoints(fit)) all.emplace_back(name, checkpoint);
  }
  return all;
}

int list(const std::vector<runs::FitDirectory>& fits, bool check, bool as_json) {
  Json entries = Json::array();
  std::vector<std::vector<std::string>> rows = {{"CHECKPOINT", "SAVED", "SIZE", check ? "STATE" : ""}};
  bool all_intact = true;
  if (fits.size() > 1) rows[0].insert(rows[0].begin(), "FIT");
  for (auto& [fit, checkpoint] : checkpoints_of(fits)) {
    std::uintmax_t bytes = 0;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(checkpoint.path))
      bytes += entry.is_regular_file() ? entry.file_size() : 0;
    const std::string saved = runs::read_manifest(checkpoint).value_or(Json::object()).value("saved", "");
    Json entry = {{"step", checkpoint.step}, {"path", checkpoint.path.string()}, {"saved", saved}, {"bytes", bytes}};
    rows.push_back({checkpoint.path.filename(), saved, core::format_bytes(static_cast<double>(bytes))});
    if (fits.size() > 1) {
      entry["fit"] = fit;
      rows.back().insert(rows.back().begin(), fit);
    }
    if (check) {
      const auto damage = runs::verify(checkpoint);
      all_intact &= !damage;
      entry["intact"] = !damage;
      if (damage) entry["damage"] = *damage;
      rows.back().push_back(damage ? "damaged: " + *damage : "intact");
    }
    entries.push_back(entry);
  }
  fmt::print("{}", as_json           ? formats::to_text(entries) + "\n"
                   : entries.empty() ? "no checkpoints yet\n"
                                     : core::format_table(rows));
  return all_intact ? kExitFinished : kExitFailed;
}

runs::Checkpoint intact_checkpoint(const runs::RunDirectory& run, std::optional<std::int64_t> step) {
  auto all = runs::list_checkpoints(run);
  std::erase_if(all, [&](const runs::Checkpoint& checkpoint) { return step && checkpoint.step != *step; });
  if (all.empty())
    throw InputError(run.path().string() + " has no such checkpoint", "list them with `gputrain checkpoints RUN`");
  runs::Checkpoint& checkpoint = all.back();
  if (const auto damage = runs::verify(checkpoint))
    throw Error(checkpoint.path.string() + " is damaged: " + *damage, "choose an earlier step");
  return checkpoint;
}

void export_weights(const runs::RunDirectory& run, std::optional<std::int64_t> step, const Path& target) {
  const runs::Checkpoint checkpoint = intact_checkpoint(run, step);
  if (std::filesystem::exists(target))
    throw InputError(target.string() + " exists", "choose another name, or remove it");
  const Path weights = checkpoint.path / "model.safetensors";
  if (std::filesystem::exists(weights)) {
    core::copy_whole_file(weights, target);
  } else {  // a script's own files
    std::filesystem::copy(checkpoint.path, target, std::filesystem::copy_options::recursive);
  }
  core::log_notice(fmt::format("wrote step {} to {}", checkpoint.step, target.string()));
}

// `run` is `whole`, or one of its fits.
void rewind(const runs::RunDirectory& whole, const runs::RunDirectory& run, std::int64_t step) {
  const core::FileLock controller = whole.lock(runs::RunDirectory::Role::controller);
  const core::FileLock trainer = whole.lock(runs::RunDirectory::Role::trainer);
  if (step > 0) intact_checkpoint(run, step);
  run.become_writer();
  if (step == runs::newest_step(run)) {
    run.describe({{"way_back", nullptr}});
    return core::log_notice(fmt::format("step {} is the newest already, and the run will go on from it", step));
  }
  const Path aside = runs::rewind_run(run, step);
  for (const runs::RunDirectory& each : {run, whole}) {
    if (each.status().state != runs::State::queued)
      each.set_state(runs::State::stopped, fmt::format("rewound to step {}", step));
  }
  core::log_notice(fmt::format("the run will go on from step {}; what came later is in {}, which you may delete", step,
                               aside.string()));
}

int checkpoints(cli::Arguments& arguments, const Environment& environment) {
  const auto named = insight::find_runs(arguments.rest(), environment);
  if (named.size() != 1)
    throw InputError("name one run directory", "write: gputrain checkpoints RUN [--verify | --export FILE]");
  const auto whole = runs::RunDirectory::existing(named[0].path());
  auto fits = runs::list_fits(whole);
  if (arguments.has("fit")) fits = {{arguments.text("fit"), runs::find_fit(whole, arguments.text("fit"))}};
  if (fits.size() > 1 && (arguments.has("rewind") || arguments.has("export")))
    throw InputError(fmt::format("{} has {} fits", whole.path().string(), fits.size()),
                     "choose one, as in --fit " + fits.back().name);
  const runs::RunDirectory& run = fits[0].directory;
  if (const auto step = arguments.integer("rewind", 0, INT64_MAX)) {
    if (arguments.has("export") || arguments.has("step"))
      throw InputError("--rewind takes neither --export nor --step", "write: gputrain checkpoints RUN --rewind STEP");
    rewind(whole, run, *step);
    return 0;
  }
  if (!arguments.has("export")) return list(fits, arguments.flag("verify"), arguments.flag("json"));
  export_weights(run, arguments.integer("step", 0, INT64_MAX), arguments.text("export"));
  return 0;
}

}  // namespace

Subcommand checkpoints_command() {
  return {{.command = "gputrain checkpoints",
           .synopsis = "RUN [--fit NAME] [--verify | --export FILE [--step N] | --rewind STEP]",
           .summary = "List, verify or export a run's checkpoints, or go back to one.",
           .options = {{"verify", "", "check every byte; the exit code is 1 if any is damaged"},
                       {"export", "FILE", "write a checkpoint's weights to this safetensors file, after verifying it"},
                       {"step", "N", "the checkpoint to export (default: the newest)"},
                       {"rewind", "STEP",
                        "make the run resume from this checkpoint, or from the start with 0; later ones are set aside"},
                       {"fit", "NAME", "the number or name of a fit, if the program has made several"},
                       kJsonOption},
           .examples = {"gputrain checkpoints runs/resnet --verify",
                        "gputrain checkpoints runs/resnet --export weights.safetensors"},
           .rest = cli::Usage::Rest::words},
          checkpoints};
}

}  // namespace gputrain::app
