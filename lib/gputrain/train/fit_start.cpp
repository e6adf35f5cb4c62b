// How a fit finds its place in the run directory, and resumes.
#include "gputrain/core/log.h"
#include "gputrain/runs/metrics.h"
#include "gputrain/runs/rewind.h"
#include "gputrain/train/ddp/agreement.h"
#include "gputrain/train/fit.h"
#include "gputrain/train/generators.h"
#include "gputrain/train/logged_values.h"
#include "gputrain/train/own_loop/loop_options.h"
#include "gputrain/train/settings.h"
#include "gputrain/train/shards/sharded_parameters.h"

namespace gputrain::train {

// On rank 0.
Json Fit::find_checkpoint() {
  place_ = FitSequence::of_process().place(call(), environment_);
  if (directories_of_runs().contains(place_.run))
    throw InputError("this program has made a gputrain::Run in " + place_.run.string() + ", so no fit can follow there",
                     "make the fit before the Run, with a fit_name, or start it as a run of its own");
  if (place_.halt) {
    const runs::RunDirectory run(place_.run);
    run.update_status([&](runs::Status& status) {
      status.saved_to_stop = true;
      if (!environment_.has("GPUTRAIN_LAUNCHER")) status.set_state(runs::State::stopped, "stopped by " + *place_.halt);
    });
    core::log_notice("the next fit does not start, because of " + *place_.halt);
    return {{"run", run.fit(place_.folder).path().string()}, {"halted", true}};
  }
  if (!place_.earlier_fit.empty()) settings_["earlier-fit"] = place_.earlier_fit;
  const runs::RunDirectory& run =
      logger_.emplace(setup_.group, options_, environment_, place_.run, place_.folder).run();
  if (!place_.folder.empty()) run.describe({{"fit_number", place_.number}});
  auto checkpoint = runs::checkpoint_to_resume(run);
  const auto has_changed_since = [&](const Json& state) {
    if (!state.contains("settings"))
      throw InputError(
          run.path().string() + " holds the checkpoints of a script or of a gputrain::Run, not of this program",
          "choose another --run-dir");
    std::vector<std::string> accepted = options_.accept_change;
    // A requeued job may land on other hardware, and must not stop for that.
    if (options_.precision == "auto" && state["automatic_precision"] == true) accepted.emplace_back("precision");
    Json saved = state["settings"];
    saved.emplace("ema-decay", "0");  // the first release did not write it
    return check_unchanged(saved, settings_, accepted, run.path());
  };
  const bool has_changed = checkpoint && has_changed_since(checkpoint->manifest["state"]);
  if (const auto step = has_changed ? runs::recorded_rewind_step(run) : std::nullopt) {
    core::log_notice(
        fmt::format("going back to step {}, from before the loss blew up; the later checkpoints are now in {}", *step,
                    runs::rewind_run(run, *step).string()));
    checkpoint = runs::checkpoint_to_resume(run);
  }
  Json found = {{"run", run.path().string()}, {"step", 0}, {"is_first", place_.number == 1}};
  if (checkpoint) {
    best_.restore(formats::field(checkpoint->manifest["state"], "best", Json()), run.path());
    runs::warn_if_diverged(run, *checkpoint);
    found.update(
        {{"step", checkpoint->step}, {"path", checkpoint->path.string()}, {"state", checkpoint->manifest["state"]}});
  }
  found["best"] = best_.save();
  const Json description = run.description();
  found["random_validation"] = formats::field(description, "random_validation", false);
  // Whether the patience is used up is worked out again, so that a higher one lets the fit go on.
  const Json end = formats::object_field(description, "finished_early");
  if (formats::field(end, "by_program", false) && end["step"] == found["step"]) {
    found["finish_reason"] = end["reason"];
  } else if (!end.empty()) {
    run.describe({{"finished_early", nullptr}});
  }
  runs::remove_partial_files(run);
  found["line"] = runs::rewind_metrics(run, found["step"]);
  writer_.emplace(run, options_.keep_checkpoints, channel_);
  return found;
}

void Fit::agree_on_settings() {
  if (!validation_ && (options_.patience > 0 || options_.eval_every > 0 || !options_.best_metric.empty()))
    throw InputError("patience, best_metric and eval_every need validation, and this fit has none",
                     "give `fit` validation data, without --no-eval, or leave those out");
  std::vector<std::string> model = describe_model(*setup_.model);
  model.emplace_back(setup_.shards ? "sharded parameters" : "whole parameters");
  require_agreement(channel_, model, "the model");
  if (setup_.shards) setup_.shards->prepare();
  settings_ = settings_of(setup_, *training_, validation_.get());
  std::vector<std::string> lines = {
      fmt::format("{} epochs or {} steps, saved every {}, logged every {}, {}validated, micro-batch {}{}",
                  options_.epochs, options_.max_steps, options_.checkpoint_steps, options_.log_every,
                  validation_ ? "" : "not ", options_.micro_batch, options_.graph ? ", as a graph" : ""),
      fmt::format("fit '{}', validated every {}, best by '{}', patience {} with {}", options_.fit_name,
                  options_.eval_every, options_.best_metric, options_.patience, options_.min_delta),
      setup_.on_gradients.empty() ? "no on_gradients callback" : "an on_gradients callback"};
  for (const auto& [name, value] : settings_.items()) lines.push_back(name + " " + value.get<std::string>());
  require_agreement(channel_, lines, "the settings");
  // A program may give callbacks to some ranks alone.
  has_step_callbacks_ = on_any_rank(!setup_.on_step.empty());
}

void Fit::restore(const Json& found) {
  const Json& saved = found["state"];
  const Path checkpoint = found["path"].get<std::string>();
  state_->restore(checkpoint, saved["settings"]["optimizer"] == settings_["optimizer"]);
  restore_generators(setup_.group, checkpoint);
  position_ = {saved["epoch"], saved["offset"]};
  if (position_.offset >= training_->size()) position_ = {position_.epoch + 1, 0};  // other data was accepted
  stepper_->window() = saved["window"];
  best_.restore(found["best"], run_directory_);
  validation_is_random_ = found["random_validation"];
  if (found.contains("finish_reason")) finish_reason_ = found["finish_reason"].get<std::string>();
}

bool Fit::resume() {
  channel_.enter("start-up", true);
  agree_on_settings();
  planned_steps_ = count_steps();
  const Json found = channel_.from_rank_zero([this] { return find_checkpoint(); });
  run_directory_ = found["run"];
  if (found.contains("halted")) return false;
  if (earlier_signal_ != 0 && found["is_first"] == false)
    channel_.request(comm::Channel::kStop, core::stop_signal_name(earlier_signal_));
  const Dataset& training = *training_;
  const BatchShapes shapes{sampler_.batch_size({}), transfer_.expand || typeid(training) == typeid(TensorDataset)};
  state_.emplace(setup_, stepper_.emplace(setup_, transfer_.expand, shapes));
  step_ = found["step"];
  resumed_line_ = found["line"];
  if (step_ > 0) restore(found);
  setup_.values->restore(formats::field(formats::object_field(found, "state"), "values", Json::array()), comm_.rank(),
                         comm_.size());
  total_steps_ = finish_reason_ ? step_ : count_steps();
  channel_.set_step(step_);
  if (logger_) logger_->begin(settings_, step_, total_steps_, state_->bytes(), setup_.precision);
  if (comm_.accelerator() != nullptr)
    sensors_.emplace(Seconds(10), [this] { channel_.set_gpu_readings(read_gpu(comm_.gpu().uuid)); });
  return true;
}

std::int64_t Fit::count_steps() const {
  const std::int64_t epochs = options_.epochs == 0 && options_.max_steps == 0 ? 1 : options_.epochs;
  std::int64_t total = options_.max_steps > 0 ? options_.max_steps : INT64_MAX;
  if (epochs > 0 && position_.epoch >= epochs) return step_;
  if (epochs > 0)
    total = std::min(
        total, step_ + sampler_.batches_left(position_) + (epochs - position_.epoch - 1) * sampler_.batches_left());
  return std::max(total, step_);
}

}  // namespace gputrain::train
