#include "gputrain/launch/sweep/local_runner.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gputrain/core/log.h"
#include "gputrain/core/system_error.h"
#include "gputrain/core/text.h"

namespace gputrain::sweep {

namespace {

// Far more than any refusal. What follows is the program's own output, which is in its log.
constexpr off_t kMaxErrorBytes = 65536;

}  // namespace

void LocalRunner::start(std::size_t index) {
  const Run& run = all()[index];
  Command command = core::concatenated({core::own_executable(), "run", "--run-dir", run.record.directory},
                                       core::concatenated(options_.run_options, {"--"}));
  Launcher& launcher = launchers_.emplace_back();
  launcher.index = index;
  launcher.last_update = directory(index).status().updated;
  launcher.errors = core::Descriptor(::memfd_create("errors", MFD_CLOEXEC));
  if (!launcher.errors) throw core::system_error("start a run");
  const core::Descriptor nothing(::open("/dev/null", O_RDWR | O_CLOEXEC));
  const core::SpawnOptions quiet{
      .input = nothing.get(), .output = nothing.get(), .errors = launcher.errors.get(), .orphan_signal = SIGTERM};
  launcher.process.emplace(core::concatenated(std::move(command), run.program), environment_, quiet);
  core::log_notice("started " + run.record.directory.string());
}

void LocalRunner::start_some(std::list<std::size_t>& waiting) {
  for (auto next = waiting.begin(); next != waiting.end() && std::ssize(launchers_) < options_.parallel;) {
    // The runs of a sweep that was killed take a while to save.
    if (directory(*next).is_live()) {
      if (!std::exchange(has_said_waiting_, true))
        core::log_notice(fmt::format("waiting for {}, which is still running", directory(*next).path().string()));
      ++next;
      continue;
    }
    if (!all()[*next].is_done()) start(*next);
    next = waiting.erase(next);
  }
}

void LocalRunner::stop_runs(int signal) {
  for (const Launcher& launcher : launchers_) {
    if (launcher.process && (signal != 0 || !directory(launcher.index).user_requested_stop()))
      launcher.process->signal(signal != 0 ? signal : SIGTERM);
  }
}

bool LocalRunner::watch(Launcher& launcher) {
  const int errors = launcher.errors.get();
  const auto code = launcher.process->poll();
  const runs::Status status = directory(launcher.index).status();
  // Until then, a request to stop is that of an earlier start, and a new one would be cleared.
  const bool has_taken_run = status.updated != launcher.last_update;
  if (!code) {
    if (has_taken_run) pause_at_rung(launcher.index, options_.pauses_by_signal);
    if (::lseek(errors, 0, SEEK_CUR) > kMaxErrorBytes && ::ftruncate(errors, 0) == 0) ::lseek(errors, 0, SEEK_SET);
    return false;
  }
  launcher.process.reset();
  const std::string said = has_taken_run ? "" : core::read_file(fmt::format("/proc/self/fd/{}", errors));
  record_end(launcher.index, *code,
             has_taken_run ? status.reason : core::replace_all(std::string(core::trim(said)), "gputrain: ", ""));
  return true;
}

void LocalRunner::run_round(const std::vector<std::size_t>& members) {
  // A run should pause before it has gone far past its rung.
  constexpr Seconds kBetweenLooks(0.1);
  std::list<std::size_t> waiting(members.begin(), members.end());
  for (Seconds limit(0); !launchers_.empty() || !waiting.empty(); limit = kBetweenLooks) {
    wait_for_stop(limit);
    launchers_.remove_if([&](Launcher& launcher) { return watch(launcher); });
    if (wait_for_stop(Seconds(0))) waiting.clear();
    start_some(waiting);
  }
}

}  // namespace gputrain::sweep
