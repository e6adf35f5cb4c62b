#include "gputrain/train/own_loop/loop.h"

#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/device/streams.h"
#include "gputrain/runs/metrics.h"
#include "gputrain/runs/rewind.h"
#include "gputrain/train/ddp/agreement.h"
#include "gputrain/train/own_loop/loop_options.h"
#include "gputrain/train/settings.h"

namespace gputrain::train {

namespace {

// Of the record under "own_loop" in a manifest's state, and of the names in the checkpoint's files.
constexpr int kOwnLoopFormat = 1;

/// What `Loop::save` has written into the manifest. Throws unless the run may go on from there with these settings.
Json loop_record_of(const runs::Checkpoint& checkpoint, const Json& settings, const std::vector<std::string>& accepted,
                    const Path& run) {
  const Json record = formats::object_field(checkpoint.manifest["state"], "own_loop");
  if (record.empty())
    throw InputError(run.string() + " holds the checkpoints of a Trainer or a script, not of a gputrain::Run",
                     "choose another --run-dir; if this program has a Trainer too, give that a fit_name");
  if (record["format_version"] > kOwnLoopFormat) {
    throw InputError(fmt::format("{} was written by a later gputrain (format {})", checkpoint.path.string(),
                                 record["format_version"].dump()),
                     "load that release, or a newer one");
  }
  try {
    check_unchanged(record["settings"], settings, accepted, run);
  } catch (const InputError& error) {
    throw InputError(error.what(),
                     fmt::format("use the earlier settings, or another --run-dir, or go on from step {} with "
                                 "`gputrain run --accept-changes`",
                                 checkpoint.step));
  }
  return record;
}

}  // namespace

Loop::Loop(Group& group, std::vector<Run::Object> objects, const RunOptions& options)
    : group_(group),
      channel_(group.communicator().channel()),
      options_(loop_options(options)),
      state_(group, std::move(objects)),
      settings_(state_.settings()) {
  for (const auto& [name, value] : options_.settings) {
    if (!settings_.emplace(name, value).second)
      throw InputError("RunOptions::settings has '" + name + "', which is one of Run's own", "give yours another name");
  }
}

Loop::~Loop() {
  if (!logger_ || (phase_ != Phase::before_loop && phase_ != Phase::in_step)) return;
  const bool has_thrown = std::uncaught_exceptions() > 0;
  if (!has_thrown) {
    core::log_warning("the program has not called Run::finish, so the steps since the last checkpoint are not saved",
                      "call `run.finish()` after the loop, also where you leave it with `break` or `return`");
  }
  if (phase_ == Phase::in_step) {
    // Or the launcher would take the program's exit code of 0 for a finished run.
    logger_->run().update_status([&](runs::Status& status) {
      status.step = step_ - 1;
      status.saved_to_stop = !has_thrown;
    });
  }
  // Otherwise the launcher, or the logger when it heard of the failure, has said what happened.
  if (environment_.has("GPUTRAIN_LAUNCHER") || logger_->run().status().state != runs::State::running) return;
  logger_->run().set_state(has_thrown ? runs::State::failed : runs::State::stopped,
                           has_thrown ? "the program threw an exception" : "the program did not call Run::finish");
}

// On rank 0.
Json Loop::find_checkpoint() {
  // A second Run would take the first one's checkpoints for its own, and find nothing to train.
  const Path path = choose_run_directory(options_, environment_);
  if (!directories_of_runs().insert(core::absolute_path(path)).second)
    throw InputError("this program has made a Run in " + path.string() + " already",
                     "make one Run, with all models; for folds or an ensemble, start each as a run of its own");
  const runs::RunDirectory& run = logger_.emplace(group_, options_, environment_, path).run();
  Json found = {{"run", run.path().string()}, {"step", 0}, {"path", ""}, {"record", Json::object()}};
  if (const auto checkpoint = runs::checkpoint_to_resume(run)) {
    std::vector<std::string> accepted = options_.accept_change;
    if (environment_.has("GPUTRAIN_ACCEPT_CHANGES")) {
      for (const auto& [name, value] : settings_.items()) accepted.push_back(name);
    }
    found["record"] = loop_record_of(*checkpoint, settings_, accepted, run.path());
    found.update({{"step", checkpoint->step}, {"path", checkpoint->path.string()}});
    runs::warn_if_diverged(run, *checkpoint);
  }
  runs::remove_partial_files(run);
  runs::rewind_metrics(run, found["step"]);
  writer_.emplace(run, options_.keep_checkpoints, channel_);
  return found;
}

void Loop::resume() {
  channel_.enter("start-up", true);
  std::vector<std::string> lines = {
      fmt::format("{} steps, saved every {}", options_.max_steps, options_.checkpoint_steps)};
  for (const auto& [name, value] : settings_.items()) lines.push_back(name + " " + value.get<std::string>());
  require_agreement(channel_, lines, "the settings");

  const Json found = channel_.from_rank_zero([this] { return find_checkpoint(); });
  directory_ = found["run"].get<std::string>();
  resumed_ = {.step = found["step"], .path = found["path"].get<std::string>()};
  record_ = found["record"];
  step_ = resumed_.step;
  if (step_ > 0) state_.restore(resumed_, record_, /*with_generators=*/false);
  channel_.set_step(step_);
  // Until a save has measured it: the weights, and Adam's two moments.
  if (logger_) logger_->begin(settings_, step_, options_.max_steps, 3 * state_.weight_bytes(), std::nullopt);
  if (comm::Communicator& ranks = group_.communicator(); ranks.accelerator() != nullptr)
    sensors_.emplace(Seconds(10), [&ranks] { ranks.channel().set_gpu_readings(read_gpu(ranks.gpu().uuid)); });
  channel_.enter("the program's own code", true);
  phase_ = Phase::before_loop;
}

void Loop::enter_loop() {
  if (step_ > 0) state_.restore(resumed_, record_, /*with_generators=*/true);
  if (logger_) unsaved_ = state_.watch_unsaved();
  if (environment_.has("GPUTRAIN_TRIAL") && logger_) {
    trial_.emplace(core::parse_duration(environment_.text("GPUTRAIN_TRIAL"), "GPUTRAIN_TRIAL"),
                   [place = group_.device()] {
                     if (!place.is_cpu()) device::current_stream(place).synchronize();
                   });
  }
  for (core::Stopwatch* timer : {&since_step_, &since_line_, &since_save_}) timer->lap();
  if (is_at_limit() || record_.value("finished", false)) conclude(std::nullopt);
}

bool Loop::next_step() {
  if (phase_ == Phase::in_step) end_step(/*is_left=*/false);
  if (phase_ == Phase::before_loop) enter_loop();
  if (phase_ == Phase::finished || phase_ == Phase::stopped) return false;
  phase_ = Phase::in_step;
  channel_.set_step(++step_);
  channel_.enter_own_step();
  return true;
}

void Loop::end_step(bool is_left) {
  state_.check_unchanged();
  if (unsaved_ && step_ == resumed_.step + 1) unsaved_->check();
  if (logger_) logger_->at_step(step_, since_step_.lap());
  if (!line_.empty()) {
    line_.update({{"step", step_}, {"time", core::wall_time()}});
    logger_->log(std::exchange(line_, Json::object()), since_line_.lap().count());
  }
  if (trial_ && trial_->count_step()) channel_.request(comm::Channel::kStop, "the end of the trial");
  const bool is_last = is_left || is_at_limit();
  const std::optional<std::string> stop_reason = is_last ? std::nullopt : vote();
  if (is_last || stop_reason || save_requested_ ||
      (options_.checkpoint_steps > 0 && step_ % options_.checkpoint_steps == 0))
    save(is_left);
  if (is_last || stop_reason) conclude(stop_reason);
}

std::optional<std::string> Loop::vote() {
  using comm::Channel;
  if (const int signal = core::StopSignals::received())
    channel_.request(Channel::kStop, core::stop_signal_name(signal));
  if (writer_) writer_->check();
  if (writer_ && options_.checkpoint_seconds > 0 && since_save_.elapsed().count() >= options_.checkpoint_seconds) {
    since_save_.lap();
    channel_.request(Channel::kSave);
  }
  const Channel::VoteResult tally = channel_.vote();
  save_requested_ |= (tally.requests & Channel::kSave) != 0;
  return (tally.requests & Channel::kStop) != 0 ? std::optional(tally.why) : std::nullopt;
}

void Loop::save(bool is_left) {
  channel_.enter("saving", false);
  if (writer_) writer_->wait();
  if (unsaved_) unsaved_->check();
  Snapshot snapshot = state_.capture();
  save_requested_ = false;
  since_save_.lap();
  if (!writer_) return;
  Json record = state_.record();
  record.update({{"format_version", kOwnLoopFormat}, {"settings", settings_}, {"finished", is_left}});
  loss_count_ = 0;
  writer_->save(std::move(snapshot), step_, {{"own_loop", record}}, std::exchange(losses_, std::nullopt));
}

void Loop::log(const std::string& name, double value) {
  if (name.empty() || name == "step" || name == "time")
    throw InputError("a metric cannot have the name '" + name + "'", "choose another; each line has its step and time");
  if (name == "loss" && !std::isfinite(value)) {
    throw Error(fmt::format("the loss is {} at step {}; the checkpoints so far are untouched",
                            std::isnan(value) ? "not a number" : "infinite", step_),
                "check the data, or go on from the last checkpoint with a lower learning rate and `gputrain run "
                "--accept-changes`",
                Error::Kind::permanent);
  }
  if (phase_ == Phase::in_step) {
    line_[name] = value;
    if (name != "loss") return;
    if (!losses_) losses_ = {.first = value};
    losses_->mean += (value - losses_->mean) / static_cast<double>(++loss_count_);
    return;
  }
  if (phase_ == Phase::before_loop && step_ > 0) return;  // the first attempt has logged it, at step 0
  // Each start runs the code outside the loop, so its values replace those of the start before.
  Json line = runs::rewind_metrics(logger_->run(), step_);
  if (!line.empty()) runs::rewind_metrics(logger_->run(), step_ - 1);
  if (line.empty()) line = {{"step", step_}, {"time", core::wall_time()}};
  line[name] = value;
  runs::append_metrics(logger_->run(), line);
}

// A rank that has gone on waits in its next collective, so it cannot answer. It may also just be slow.
void Loop::agree_to_leave() {
  constexpr Seconds kPatience(10);
  channel_.enter("Run::finish", true);
  const core::Periodic reminder(Seconds(1), [&, waited = core::Stopwatch(), has_warned = false]() mutable {
    if (waited.elapsed() < kPatience || std::exchange(has_warned, true)) return;
    core::log_warning(
        fmt::format("rank {} has left the loop at step {}, and waits for the others", group_.rank(), step_),
        "all ranks must leave at the same step: decide from a value that all have, such as the loss that "
        "`backward` returns");
  });
  require_agreement(channel_, {fmt::format("step {}", step_)}, "where the loop ends");
}

int Loop::finish() {
  if (phase_ == Phase::in_step) {
    agree_to_leave();
    end_step(/*is_left=*/!is_at_limit());
  }
  if (phase_ == Phase::before_loop) enter_loop();
  if (phase_ == Phase::before_loop)
    throw InputError("Run::finish was called before the loop had begun", "train in `while (run.next_step())` first");
  return phase_ == Phase::finished ? kExitFinished : kExitStopped;
}

void Loop::record_trial() {
  Json trial = trial_->measurements();
  trial.update({{"first_step", resumed_.step},
                {"total_steps", options_.max_steps},
                {"keep_checkpoints", options_.keep_checkpoints},
                {"gradient_bytes", state_.weight_bytes()}});
  if (device::Accelerator* gpu = group_.communicator().accelerator()) trial["peak_gpu_bytes"] = gpu->peak_bytes();
  logger_->run().update_status([&](runs::Status& status) { status.trial = trial; });
}

void Loop::conclude(std::optional<std::string> stop_reason) {
  if (!stop_reason && environment_.has("GPUTRAIN_TRIAL")) stop_reason = "the end of the trial";
  channel_.enter("saving", false);
  channel_.from_rank_zero([&] {
    const runs::RunDirectory& run = logger_->run();
    if (trial_) record_trial();
    if (!stop_reason) writer_->finish(step_);
    writer_->wait();
    // So that the launcher knows, even if the program drops the exit code.
    run.update_status([&](runs::Status& status) { status.saved_to_stop = stop_reason.has_value(); });
    logger_->end(stop_reason ? runs::State::stopped : runs::State::finished,
                 stop_reason ? "stopped by " + *stop_reason : "");
    core::log_notice(
        stop_reason
            ? fmt::format("saved step {} and stopped, because of {}; the same command with --run-dir {} goes on", step_,
                          *stop_reason, core::shell_quote(run.path().string()))
            : fmt::format("{} at step {}; the weights are in {}",
                          step_ > resumed_.step ? "finished" : "nothing to train: this run finished", step_,
                          run.final_weights().string()));
    return Json();
  });
  phase_ = stop_reason ? Phase::stopped : Phase::finished;
  signals_.reset();
  channel_.enter("the program's own code", true);
}

}  // namespace gputrain::train
