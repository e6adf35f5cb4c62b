#include "gputrain/runs/run_directory.h"

#include <ctime>
#include <fmt/chrono.h>
#include <fmt/format.h>
#include <mutex>

#include "gputrain/core/log.h"
#include "gputrain/core/random.h"

namespace gputrain::runs {

namespace {

constexpr const char* kUpdateLock = ".update.lock";
constexpr const char* kWriter = ".writer";
// A request to stop that is written beforehand, since renaming it needs no space on a full disk.
constexpr const char* kSpareStop = ".spare-stop.json";

std::string stop_text(const std::string& reason, bool by_user) {
  return formats::to_text({{"reason", reason}, {"by_user", by_user}}) + "\n";
}

// These files are not synced, so a power cut may leave one empty.
Json read_object(const Path& path) { return formats::object_or_empty(core::try_read_file(path).value_or("")); }

// Launcher and trainer change different keys of the same files. One that is frozen with the lock
// in hand must not freeze the other, so the wait is short and its failure is tolerated.
std::optional<core::FileLock> lock_for_update(const Path& run) {
  return core::FileLock::acquire(run / kUpdateLock, Seconds(2));
}

Path lock_path(const Path& run, RunDirectory::Role role) {
  return run / (role == RunDirectory::Role::controller ? ".controller.lock" : ".trainer.lock");
}

}  // namespace

RunDirectory RunDirectory::existing(const Path& path) {
  RunDirectory run(path);
  if (run.description().empty()) {
    throw InputError(path.string() + " is not a run directory: it has no run.json",
                     "`gputrain status` lists your runs");
  }
  return run;
}

Path RunDirectory::fresh_path(const Path& parent, const std::string& name) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  ::localtime_r(&now, &local);
  return parent / fmt::format("{}-{:%Y%m%d-%H%M%S}-{}", name, local, core::random_hex(3));
}

RunDirectory RunDirectory::fit(const std::string& name) const {
  RunDirectory inner = *this;
  if (!name.empty()) inner.path_ = fits() / name;
  return inner;
}

void RunDirectory::create() const {
  core::make_directories(path_ == top_ ? logs() : path_);
  if (description().empty()) describe(Json::object());
}

Json RunDirectory::description() const {
  const Path file = path_ / "run.json";
  if (!std::filesystem::exists(file)) return Json::object();
  Json description = formats::object_or_empty(core::read_file(file));
  if (!description.contains("format_version") || !description["format_version"].is_number_integer()) {
    throw InputError(file.string() + " is damaged, or is another program's",
                     "delete that file to go on from the checkpoints there, or choose another --run-dir");
  }
  if (description["format_version"] > kFormatVersion) {
    throw InputError(fmt::format("{} was written by a later gputrain (format {})", file.string(),
                                 description["format_version"].dump()),
                     "load that release, or a newer one");
  }
  return description;
}

void RunDirectory::describe(const Json& changes) const {
  require_writer();
  const auto lock = lock_for_update(path_);
  const Json before = description();
  const Json first = {{"format_version", kFormatVersion},
                      {"id", core::random_hex(8)},
                      {"created", core::format_date(core::wall_time())}};
  Json after = before.empty() ? first : before;
  after.update(changes);
  std::erase_if(after.get_ref<Json::object_t&>(), [](const auto& item) { return item.second.is_null(); });
  if (after != before) core::replace_file(path_ / "run.json", formats::to_text(after, 2) + "\n", durability_);
}

Status RunDirectory::status() const { return status_from(read_object(path_ / "status.json")); }

void RunDirectory::update_status(const std::function<void(Status&)>& change) const {
  if (!is_writer()) return;
  bool is_news = false;
  try {
    const auto lock = lock_for_update(path_);
    const Status before = status();
    Status after = before;
    change(after);
    after.updated = core::wall_time();
    is_news = !before.exists || after.state != before.state;
    core::replace_file(path_ / "status.json", formats::to_text(json_of(after), 2) + "\n",
                       is_news && after.state != State::running ? durability_ : core::Durability::cached);
  } catch (const Error& error) {
    if (is_news) core::log_warning(error.what(), error.remedy());
  }
}

core::FileLock RunDirectory::lock(Role role) const {
  // The patience covers an earlier attempt that is still dying.
  auto lock = core::FileLock::acquire(lock_path(path_, role), Seconds(3));
  const Status last = status();
  // Without locks, a status that was refreshed in the last minute stands in for one.
  const bool seems_live = lock && !lock->enforced() && role == Role::controller && last.state == State::running &&
                          core::wall_time() - last.updated < 60;
  if (!lock || seems_live) {
    throw InputError(fmt::format("another run is using {} (pid {} on {})", path_.string(), last.pid, last.host),
                     "choose another --run-dir, or end that run with `gputrain stop`");
  }
  if (!lock->enforced())
    core::log_warning("the file system of " + path_.string() + " has no locks",
                      "take care not to start this run twice");
  return std::move(*lock);
}

bool RunDirectory::is_locked(Role role) const { return core::FileLock::is_held(lock_path(path_, role)); }

void RunDirectory::break_locks() const {
  for (const Role role : {Role::controller, Role::trainer}) core::try_remove(lock_path(path_, role));
  core::try_remove(path_ / kUpdateLock);
}

void RunDirectory::become_writer() const {
  const std::string fresh = core::random_hex(16);
  core::replace_file(top_ / kWriter, fresh, core::Durability::cached);
  *token_ = fresh;
  core::replace_file(top_ / kSpareStop, stop_text("`gputrain stop`", true), core::Durability::cached);
}

std::optional<std::string> RunDirectory::last_token() const { return core::try_read_file(top_ / kWriter); }

bool RunDirectory::is_writer() const {
  if (token_->empty()) return true;
  if (const auto found = last_token()) return *found == *token_;
  // A file server that fails to answer has not given the run to anyone else.
  std::error_code unknown;
  return std::filesystem::exists(top_ / kWriter, unknown) || unknown;
}

void RunDirectory::require_writer() const {
  if (is_writer()) return;
  throw Error(
      path_.string() + " was moved or removed, or a newer start has taken it over; nothing more is written there",
      "if you moved it, go on with --run-dir and its new path", Error::Kind::permanent);
}

void RunDirectory::request_stop(const std::string& reason, bool by_user) const {
  require_writer();
  if (!by_user && stop_request()) return;
  try {
    core::replace_file(path_ / "stop.json", stop_text(reason, by_user));
  } catch (const Error&) {
    if (!by_user || !std::filesystem::exists(path_ / kSpareStop)) throw;
    core::rename_path(path_ / kSpareStop, path_ / "stop.json");
  }
}

std::optional<RunDirectory::StopRequest> RunDirectory::stop_request() const {
  const Json request = read_object(path_ / "stop.json");
  if (request.empty()) return std::nullopt;
  return StopRequest{request.value("reason", ""), request.value("by_user", false)};
}

void RunDirectory::clear_stop_request() const {
  if (is_writer()) core::try_remove(path_ / "stop.json");
}

}  // namespace gputrain::runs
