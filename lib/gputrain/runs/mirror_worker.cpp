#include "gputrain/runs/mirror_worker.h"

#include <algorithm>

#include "gputrain/core/log.h"
#include "gputrain/runs/fits.h"

namespace gputrain::runs {

MirrorWorker::MirrorWorker(const RunDirectory& run, const std::string& destination, const Environment& environment,
                           bool may_be_away)
    : run_(run), mirror_(run, destination, environment) {
  try {
    mirror_.connect(true);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::input) throw;
    if (!may_be_away) throw InputError("cannot use the mirror " + destination + ": " + error.what(), error.remedy());
  }
  report("");
}

MirrorWorker::~MirrorWorker() {
  closing_ = true;
  mirror_.cancel();
}

void MirrorWorker::start() {
  thread_.emplace(Seconds(0.2), [this] { work(); });
}

void MirrorWorker::report(const std::string& error) {
  Status::Mirror summary = mirror_.summary();
  summary.error = error;
  if (summary != reported_) run_.update_status([&](Status& status) { status.mirror = summary; });
  reported_ = summary;
  const std::scoped_lock lock(mutex_);
  error_ = error;
}

void MirrorWorker::work() {
  constexpr Seconds kLogsEvery(60);
  constexpr Seconds kWarnEvery(600);
  const int asked = flushes_asked_;
  const bool flushing = asked != flushes_done_;
  if (lost_ || since_failure_.elapsed() < (flushing ? std::min(pause_, Seconds(2)) : pause_)) return;
  try {
    const bool failing = pause_ > Seconds(0);
    const bool complete = mirror_.update(flushing || failing || since_all_.elapsed() > kLogsEvery);
    if (complete && flushing && reads_back_) mirror_.read_back();
    if (failing) core::log_notice("the mirror works again");
    pause_ = Seconds(0);
    report("");
    if (!complete) return;
    since_all_.lap();
    flushes_done_ = asked;
  } catch (const MirrorLost& error) {
    core::log_warning(std::string(error.what()) + "; this run goes on without a mirror", error.remedy());
    report(error.what());
    lost_ = true;
  } catch (const std::exception& error) {
    if (closing_) return;
    if (pause_ == Seconds(0) || since_warning_.elapsed() > kWarnEvery) {
      core::log_warning(std::string("the mirror is behind: ") + error.what(),
                        "training goes on, and the copy is tried again");
      since_warning_.lap();
    }
    pause_ = std::clamp(pause_ * 2, Seconds(1), Seconds(60));
    since_failure_.lap();
    report(error.what());
  }
}

// A transfer is prepared in the run directory. Only a write shows a quota as well as a full disk.
bool MirrorWorker::has_room_to_work() const {
  constexpr std::size_t kProbeBytes = 65536;
  const Path probe = run_.path() / ".mirror/probe";
  try {
    core::replace_file(probe, std::string(kProbeBytes, ' '));
  } catch (const Error& error) {
    return error.kind() != Error::Kind::permanent;
  }
  core::try_remove(probe);
  return true;
}

std::optional<std::string> MirrorWorker::flush(const std::function<bool()>& give_up, bool read_back) {
  reads_back_ = read_back;
  const int ticket = ++flushes_asked_;
  constexpr Seconds kProbeEvery(3);
  core::Stopwatch since_probe;
  while (flushes_done_ < ticket) {
    if (since_probe.elapsed() > kProbeEvery) {
      if (!has_room_to_work()) return "the disk of the run directory is full";
      since_probe.lap();
    }
    if (lost_ || give_up()) {
      const std::scoped_lock lock(mutex_);
      return error_.empty() ? "the upload had not finished" : error_;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  if (run_.status().mirror.step < saved_steps(run_)) return "the newest checkpoint is damaged";
  return std::nullopt;
}

}  // namespace gputrain::runs
