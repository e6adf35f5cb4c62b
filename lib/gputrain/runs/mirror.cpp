#include "gputrain/runs/mirror.h"

#include <algorithm>
#include <fmt/format.h>

#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/runs/fits.h"
#include "gputrain/runs/rewind.h"

namespace gputrain::runs {

namespace {

namespace fs = std::filesystem;

constexpr int kMirrorFormat = 1;
constexpr std::size_t kKept = 2;
constexpr const char* kIndex = "mirror.json";

Json blank_index() {
  return {{"format_version", kMirrorFormat},
          {"checkpoints", Json::object()},
          {"unverified", Json::object()},
          {"files", Json::array()}};
}

// A link holds a file's content even if the run replaces or deletes it meanwhile. Files that grow in
// place are copied, so that what is verified is what was sent.
void stage(const Path& from, const Path& to, bool grows) {
  core::make_directories(to.parent_path());
  std::error_code no_link;
  if (!grows) fs::create_hard_link(from, to, no_link);
  if (grows || no_link) fs::copy_file(from, to);
}

Remote::Names files_under(const Path& root, const Path& folder) {
  Remote::Names names;
  std::error_code missing;
  for (const auto& entry : fs::recursive_directory_iterator(root / folder, missing)) {
    const bool hidden = entry.path().filename().string().starts_with(".partial-");
    if (entry.is_regular_file() && !hidden) names.push_back(entry.path().lexically_relative(root));
  }
  return names;
}

Remote::Names safe_names(const Json& list) {
  auto names = list.get<Remote::Names>();
  if (!std::ranges::all_of(names, core::stays_inside))
    throw InputError("mirror.json names a file outside the mirror", "choose another --mirror");
  return names;
}

std::int64_t step_of(const std::string& name) {
  return core::parse_integer(name.substr(name.find('-') + 1)).value_or(0);
}

std::vector<std::string> oldest_first(const Json& checkpoints) {
  std::vector<std::string> names;
  for (const auto& item : checkpoints.items()) names.push_back(item.key());
  std::ranges::sort(names, {}, step_of);
  return names;
}

using Steps = std::vector<std::int64_t>;

// The lowest step among the rewinds that `behind` lacks.
std::optional<std::int64_t> rewind_to_follow(const Steps& ahead, const Steps& behind) {
  if (ahead.size() <= behind.size()) return std::nullopt;
  return *std::min_element(ahead.begin() + std::ssize(behind), ahead.end());
}

// The last checkpoint from before the loss blew up. In a healthy run it is one of the newest anyway.
std::string sound_checkpoint(const RunDirectory& run) {
  return checkpoint_name(newest_loss_record(run).value_or(LossRecord{}).sound_step);
}

std::int64_t newest_intact(const RunDirectory& run) {
  auto all = list_checkpoints(run);
  const auto found = std::find_if(all.rbegin(), all.rend(), [](Checkpoint& checkpoint) { return !verify(checkpoint); });
  return found == all.rend() ? -1 : found->step;
}

}  // namespace

Mirror::Mirror(RunDirectory run, std::string destination, const Environment& environment, const Mirror* parent)
    : run_(std::move(run)),
      destination_(std::move(destination)),
      environment_(environment),
      scratch_(run_.path() / ".mirror"),
      is_cancelled_(parent != nullptr ? parent->is_cancelled_ : cancel_) {
  if (is_local_destination(destination_) &&
      core::stays_inside(fs::weakly_canonical(core::absolute_path(destination_))
                             .lexically_relative(fs::weakly_canonical(run_.path())))) {
    throw InputError("the mirror " + destination_ + " is inside the run directory", "choose a place that outlives it");
  }
  remote_ = open_remote(destination_, scratch_, environment, is_cancelled_);
  core::make_directories(scratch_);
}

Mirror::~Mirror() { core::try_remove(scratch_); }

Path Mirror::empty_staging(const char* name) const {
  Path folder = scratch_ / name;
  core::try_remove(folder);
  core::make_directories(folder);
  return folder;
}

std::optional<Json> Mirror::read_index() {
  const Path folder = empty_staging("index");
  try {
    remote_->download({kIndex}, folder);
  } catch (const Error&) {
    if (std::ranges::count(remote_->list(), kIndex) > 0) throw;
  }
  if (!fs::exists(folder / kIndex)) return std::nullopt;
  return formats::object_or_empty(core::read_file(folder / kIndex));
}

void Mirror::require_ownership() {
  run_.require_writer();
  const auto there = read_index();
  if (there && formats::text_field(*there, "writer") == token_) return;
  if (there && !there->empty()) {
    throw MirrorLost(destination_ + " has been taken over by another run, or by a later start of this one",
                     "give each run a mirror folder of its own, and run it on one machine at a time");
  }
  Json blank = index_;
  blank.update(blank_index());
  blank.erase("fits");
  sent_.clear();
  fits_.clear();
  send_index(blank);
  throw Error(destination_ + " has lost its contents, and is filled again", "");
}

void Mirror::write_index(const Json& index) {
  require_ownership();
  send_index(index);
}

void Mirror::send_index(const Json& index) {
  const Path folder = empty_staging("index");
  core::replace_file(folder / kIndex, formats::to_text(index, 2) + "\n", core::Durability::cached);
  remote_->upload(folder);
  index_ = index;
}

void Mirror::connect(bool restore) {
  const Remote::Names there = remote_->list();
  const auto has = [&](const char* name) { return std::ranges::count(there, name) > 0; };
  const std::string remedy = "give each run a mirror folder of its own; nothing there was changed";
  Json index = blank_index();
  if (has(kIndex)) {
    index = read_index().value_or(Json::object());
    if (formats::count_field(index, "format_version") != kMirrorFormat) {
      throw InputError(fmt::format("{} in {} is damaged, or was written by a later gputrain", kIndex, destination_),
                       remedy);
    }
    const bool holds_work = !index["checkpoints"].empty() || index.contains("fits");
    const bool is_ours = index["run_id"] == run_.description()["id"];
    if (holds_work && !is_ours && (!restore || !list_checkpoints(run_).empty() || saved_steps(run_) > 0))
      throw InputError(destination_ + " is the mirror of another run", remedy);
  } else if (std::ranges::any_of(std::array{"run.json", "metrics.jsonl", "model.safetensors", "best.safetensors",
                                            "checkpoints/", "logs/", "fits/", "adapter/", "model/"},
                                 has)) {
    throw InputError(destination_ + " holds files that a mirror would overwrite", remedy);
  }
  index_ = index;
  try {
    if (index["run_id"] == run_.description()["id"]) {
      follow_rewinds_there();
      if (restore) follow_rewinds_here();
    }
    if (restore && !index_["checkpoints"].empty()) restore_run();
    if (restore) restore_fits();
    index = index_;
    if (index["run_id"] != run_.description()["id"]) index.erase("rewinds");
    index.update({{"run_id", run_.description()["id"]}, {"writer", token_}});
    run_.require_writer();
    send_index(index);
  } catch (...) {
    index_ = nullptr;
    throw;
  }
}

Remote::Names Mirror::mirrored_fits() const {
  auto names = formats::field(index_, "fits", Remote::Names{});
  if (!std::ranges::all_of(names, is_fit_name))
    throw InputError("mirror.json names a fit outside the mirror", "choose another --mirror");
  return names;
}

Mirror& Mirror::mirror_of_fit(const std::string& name) {
  if (!fits_.contains(name)) {
    const char* slash = destination_.ends_with('/') || destination_.ends_with(':') ? "" : "/";
    fits_[name] = std::make_unique<Mirror>(run_.fit(name), destination_ + slash + "fits/" + name, environment_, this);
  }
  return *fits_.at(name);
}

void Mirror::restore_fits() {
  const Remote::Names names = mirrored_fits();
  // Where every fit has a name, the top has no checkpoint to bring its files along.
  if (!names.empty() && index_["run_id"] != run_.description()["id"]) restore_files();
  for (const std::string& name : names) {
    run_.fit(name).create();
    mirror_of_fit(name).connect(true);
  }
}

std::int64_t Mirror::newest_mirrored() const {
  return index_.is_null() || index_["checkpoints"].empty() ? -1 : step_of(oldest_first(index_["checkpoints"]).back());
}

bool Mirror::restore_checkpoint(const std::string& name) {
  const Path folder = empty_staging();
  Checkpoint copy{step_of(name), folder / "checkpoints" / checkpoint_name(step_of(name)), {}};
  std::optional<std::string> damage;
  try {
    remote_->download(safe_names(index_["checkpoints"][name]), folder);
    damage = verify(copy);
  } catch (const Error& error) {
    remote_->list();  // throws if the whole mirror is away, which is no reason to fall back
    damage = error.what();
  }
  if (damage) {
    core::log_warning(fmt::format("the mirror's {} is damaged: {}", name, *damage));
    index_["unverified"][name] = index_["checkpoints"][name];  // so that a sound one will be sent in its place
    index_["checkpoints"].erase(name);
    return false;
  }
  for (const std::string& file : files_under(copy.path, "")) core::sync_file(copy.path / file);
  core::make_directories(run_.checkpoints());
  const Checkpoint local{copy.step, run_.checkpoints() / copy.path.filename(), {}};
  if (fs::exists(local.path)) set_aside(local);
  core::rename_path(copy.path, local.path);
  return true;
}

void Mirror::follow_rewinds_there() {
  const Steps here = rewinds_of(run_);
  const auto step = rewind_to_follow(here, formats::field(index_, "rewinds", Steps{}));
  if (!step) return;
  // They are deleted after the next upload.
  for (const std::string& name : oldest_first(index_["checkpoints"])) {
    if (step_of(name) <= *step) continue;
    index_["unverified"][name] = index_["checkpoints"][name];
    index_["checkpoints"].erase(name);
  }
  index_["rewinds"] = here;
  damaged_.clear();
}

void Mirror::follow_rewinds_here() {
  const auto there = formats::field(index_, "rewinds", Steps{});
  const auto step = rewind_to_follow(there, rewinds_of(run_));
  if (!step) return;
  if (newest_step(run_) > *step) {
    core::log_notice(fmt::format("the run was rewound to step {} elsewhere; what came later here is now in {}", *step,
                                 rewind_run(run_, *step).string()));
  }
  run_.describe({{"rewinds", there}});
}

// A file that the mirror has lost must not stand between the user and her checkpoints.
void Mirror::download_files(const Path& folder) {
  const Remote::Names listed = safe_names(index_["files"]);
  try {
    remote_->download(listed, folder);
  } catch (const Error&) {
    // Results that are there must arrive, or the next upload would replace them with less.
    const Remote::Names there = remote_->list();
    Remote::Names results;
    std::ranges::copy_if(listed, std::back_inserter(results),
                         [&](const std::string& name) { return std::ranges::count(there, name) > 0; });
    remote_->download(results, folder);
  }
  Remote::Names lost;
  index_["files"] = Json::array();
  for (const std::string& name : listed) {
    fs::exists(folder / name) ? index_["files"].push_back(name) : lost.push_back(name);
  }
  if (lost.empty()) return;
  core::log_warning(fmt::format("the mirror has lost {:.300}", core::join(lost, ", ")),
                    "the run is restored without that");
}

void Mirror::restore_files() {
  const Path folder = empty_staging();
  download_files(folder);
  for (const std::string& name : files_under(folder, "")) {
    const bool keep_ours = name == "status.json" || (name.starts_with("logs/") && fs::exists(run_.path() / name));
    if (keep_ours) continue;
    core::make_directories((run_.path() / name).parent_path());
    core::rename_path(folder / name, run_.path() / name);
  }
  run_.describe({{"id", index_["run_id"]}, {"rewinds", formats::field(index_, "rewinds", Json())}});
}

void Mirror::restore_run() {
  const std::int64_t here = newest_intact(run_);
  if (newest_mirrored() <= here) return;
  // The small files first: once a checkpoint is here, no later start restores anything.
  restore_files();
  const auto names = oldest_first(index_["checkpoints"]);
  for (auto name = names.rbegin(); name != names.rend() && step_of(*name) > here; ++name) {
    if (!restore_checkpoint(*name)) continue;
    core::log_notice(fmt::format("restored {} from {}", *name, destination_));
    if (const std::string sound = sound_checkpoint(run_);
        index_["checkpoints"].contains(sound) && !fs::exists(run_.checkpoints() / sound))
      restore_checkpoint(sound);
    return;
  }
  if (here < 0)
    throw InputError("every checkpoint in the mirror " + destination_ + " is damaged",
                     "to start afresh, choose another --mirror and --run-dir");
}

Remote::Names Mirror::result_files() const {
  Remote::Names names = {"run.json", "metrics.jsonl", "model.safetensors", "best.safetensors"};
  for (const char* folder : {"adapter", "model"}) names = core::concatenated(names, files_under(run_.path(), folder));
  return names;
}

std::map<std::string, std::string> Mirror::changed_files() const {
  Remote::Names names = core::concatenated(result_files(), {"status.json", "attempts.json", "job.sbatch"});
  for (const char* folder : {"logs", "config", "evaluations"})
    names = core::concatenated(names, files_under(run_.path(), folder));
  std::map<std::string, std::string> changed;
  for (const std::string& name : names) {
    std::error_code missing;
    const auto size = fs::file_size(run_.path() / name, missing);
    const std::string stamp =
        fmt::format("{} {}", size, fs::last_write_time(run_.path() / name, missing).time_since_epoch().count());
    if (!missing && (!sent_.contains(name) || sent_.at(name) != stamp)) changed[name] = stamp;
  }
  return changed;
}

void Mirror::upload_files() {
  const auto changed = changed_files();
  if (changed.empty()) return;
  const Path folder = empty_staging();
  Json index = index_;
  for (const auto& [name, stamp] : changed) {
    stage(run_.path() / name, folder / name, name.starts_with("logs/") || name == "metrics.jsonl");
    if (std::ranges::count(index["files"], Json(name)) == 0) index["files"].push_back(name);
  }
  require_ownership();
  remote_->upload(folder);
  if (index != index_) write_index(index);
  for (const auto& [name, stamp] : changed) sent_[name] = stamp;
}

void Mirror::upload_checkpoint(const Checkpoint& checkpoint) {
  const core::Stopwatch timer;
  const std::string name = checkpoint_name(checkpoint.step);
  const Remote::Names files = files_under(run_.path(), Path("checkpoints") / name);
  // Before any transfer, during which the run may replace this checkpoint with newer ones.
  const Path folder = empty_staging();
  for (const std::string& file : files) stage(run_.path() / file, folder / file, false);
  Checkpoint staged{checkpoint.step, folder / "checkpoints" / name, {}};
  if (const auto damage = verify(staged)) {
    if (fs::exists(checkpoint.path)) core::log_warning(fmt::format("{} is not mirrored, because {}", name, *damage));
    damaged_.push_back(checkpoint.step);
    return;
  }
  // Noted before it is sent, so that a part left by a crash can be cleaned up.
  Json index = index_;
  index["unverified"][name] = files;
  write_index(index);
  remote_->upload(folder);
  upload_files();  // the metrics up to this step must be there before the checkpoint counts
  index = index_;
  index["unverified"].erase(name);
  index["checkpoints"][name] = files;
  write_index(index);
  upload_seconds_ = timer.elapsed().count();
}

void Mirror::prune() {
  Json index = index_;
  const auto names = oldest_first(index["checkpoints"]);
  const std::string sound = sound_checkpoint(run_);
  for (std::size_t i = 0; i + kKept < names.size(); ++i) {
    if (names[i] == sound) continue;
    index["unverified"][names[i]] = index["checkpoints"][names[i]];
    index["checkpoints"].erase(names[i]);
  }
  if (index["unverified"].empty()) return;
  index != index_ ? write_index(index) : require_ownership();
  for (const auto& [name, files] : index["unverified"].items())
    remote_->remove("checkpoints/" + checkpoint_name(step_of(name)), safe_names(files));
  index["unverified"] = Json::object();
  write_index(index);
}

bool Mirror::update(bool everything) {
  const bool is_complete = update_own(everything);
  return update_fits(everything) && is_complete;
}

bool Mirror::update_fits(bool everything) {
  // A program may have hundreds of fits, of which only the last few change.
  constexpr Seconds kAllEvery(5);
  if (!std::filesystem::exists(run_.fits())) return true;
  Remote::Names names;
  if (everything || since_all_fits_.elapsed() > kAllEvery) {
    since_all_fits_.lap();
    for (const FitDirectory& fit : inner_fits(run_)) names.push_back(fit.name);
  } else if (const std::string current = run_.status().fit;
             fits_.contains(current) || (is_fit_name(current) && fs::exists(run_.fit(current).metrics()))) {
    names.push_back(current);
  }
  bool is_complete = true;
  for (const std::string& name : names) {
    if (std::ranges::count(mirrored_fits(), name) == 0) {
      upload_files();  // a restore needs the run's own run.json
      Json index = index_;
      index["fits"].push_back(name);
      write_index(index);
    }
    Mirror& fit = mirror_of_fit(name);
    if (fit.index_.is_null()) require_ownership();
    is_complete &= fit.update(everything);
    if (fit.upload_seconds_ > 0) upload_seconds_ = std::exchange(fit.upload_seconds_, 0);
  }
  return is_complete;
}

bool Mirror::update_own(bool everything) {
  if (index_.is_null()) connect(false);
  if (rewinds_of(run_).size() > formats::field(index_, "rewinds", Steps{}).size()) {
    require_ownership();
    follow_rewinds_there();
    send_index(index_);
  }
  const auto next = [&]() -> std::optional<Checkpoint> {
    const auto all = list_checkpoints(run_);
    const auto there = oldest_first(index_["checkpoints"]);
    const std::string sound = sound_checkpoint(run_);
    for (auto checkpoint = all.rbegin(); checkpoint != all.rend(); ++checkpoint) {
      const std::string name = checkpoint_name(checkpoint->step);
      const bool is_recent = checkpoint < all.rbegin() + std::min(all.size(), kKept) &&
                             (there.size() < kKept || checkpoint->step > step_of(there[there.size() - kKept]));
      if ((is_recent || name == sound) && !index_["checkpoints"].contains(name) &&
          std::ranges::count(damaged_, checkpoint->step) == 0)
        return *checkpoint;
    }
    return std::nullopt;
  };
  if (const auto checkpoint = next()) {
    upload_checkpoint(*checkpoint);
    prune();
  }
  const auto changed = changed_files();
  if (everything || changed.contains("best.safetensors") || changed.contains("model.safetensors")) upload_files();
  return everything && !next();
}

void Mirror::read_back() {
  if (!fits_.empty()) require_ownership();
  for (const auto& [name, fit] : fits_) fit->read_back();
  const Path folder = empty_staging();
  // Logs and the status are left out: they still change, and a restore does without them.
  for (const std::string& name : result_files()) {
    if (fs::exists(run_.path() / name)) stage(run_.path() / name, folder / name, false);
  }
  const std::string newest = checkpoint_name(newest_mirrored());
  for (const std::string& file : files_under(run_.path(), Path("checkpoints") / newest))
    stage(run_.path() / file, folder / file, false);
  const bool is_whole = remote_->has_copy_of(folder);
  require_ownership();
  if (is_whole) return;
  index_["checkpoints"].erase(newest);
  sent_.clear();
  throw Error("files in " + destination_ + " have been changed or removed, and are sent again", "");
}

Status::Mirror Mirror::summary() const {
  std::int64_t steps = std::max<std::int64_t>(newest_mirrored(), 0);
  for (const auto& [name, fit] : fits_) steps += fit->summary().step;
  return {destination_, steps, upload_seconds_};
}

}  // namespace gputrain::runs
