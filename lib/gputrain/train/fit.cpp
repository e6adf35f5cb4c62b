#include "gputrain/train/fit.h"

#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/runs/rewind.h"
#include "gputrain/train/evaluation.h"
#include "gputrain/train/generators.h"
#include "gputrain/train/logged_values.h"
#include "gputrain/train/settings.h"

namespace gputrain::train {

namespace {

using comm::Channel;

constexpr std::string_view kOwnRequest = "the program's request";

Sampler make_sampler(const Setup& setup, const Dataset& training) {
  const TrainerOptions& options = setup.options;
  // With fewer samples than that, the user has chosen one a rank, which is sound where feature maps are larger than
  // 1x1.
  const bool needs_pairs = has_batch_norm(*setup.model) && options.batch_size >= 2 * setup.group.size();
  return {training.size(), {.batch_size = options.batch_size, .seed = options.seed, .least = needs_pairs ? 2 : 1}};
}

}  // namespace

std::string stop_request_of(const Setup& setup) { return fmt::format("{} {}", kOwnRequest, setup.id); }

Fit::Fit(const Setup& setup, std::shared_ptr<const Dataset> training, std::shared_ptr<const Dataset> validation)
    : setup_(setup),
      options_(setup.options),
      comm_(setup.group.communicator()),
      channel_(comm_.channel()),
      training_(std::move(training)),
      validation_(std::move(validation)),
      sampler_(make_sampler(setup, *training_)),
      transfer_(data::plan_transfer(MicroBatches(setup).source(training_), comm_.device())),
      best_(options_) {}

bool Fit::on_any_rank(bool holds_here) {
  return channel_.gather_and_decide(holds_here, [](const std::vector<Json>& all) { return std::ranges::max(all); });
}

void Fit::run_callbacks(const std::function<void()>& callbacks) {
  channel_.enter("a callback", true);
  setup_.wants_finish = false;
  callbacks();
  const bool wants_finish = std::exchange(setup_.wants_finish, std::nullopt) == true;
  if (on_any_rank(wants_finish)) finish_early("the program asked for it", true);
}

void Fit::finish_early(const std::string& reason, bool by_program) {
  total_steps_ = step_;
  finish_reason_ = reason;
  if (!logger_) return;
  logger_->set_total_steps(step_);
  logger_->run().describe({{"finished_early", {{"step", step_}, {"reason", reason}, {"by_program", by_program}}}});
}

void Fit::train_step(Loader& loader) {
  channel_.set_step(step_ + 1);
  channel_.enter("loading data", false);
  const core::Stopwatch waited;
  StepInput input{loader.next(), sampler_.batch_size(position_), step_ + 1,
                  learning_rate(options_, step_, total_steps_, position_.epoch, setup_.schedule)};
  if (training_->is_ragged()) input.ragged_share = std::ssize(sampler_.samples(position_, comm_.rank(), comm_.size()));
  stepper_->step(input, waited.elapsed());
  ++step_;
  position_ = loader.position();
  const auto ends_stretch = [this] { return at_epoch_end() || validates(); };
  const bool has_ended_stretch = ends_stretch();
  if (has_ended_stretch) stepper_->end_epoch();
  if (has_step_callbacks_) {
    run_callbacks([this] {
      for (const auto& callback : setup_.on_step) callback(step_);
    });
  }
  if (!has_ended_stretch && ends_stretch()) stepper_->end_epoch();  // a callback has made this step the last
  const Seconds took = since_step_.lap();
  stepper_->window().seconds += took.count();
  if (logger_) logger_->at_step(step_, took);
}

bool Fit::vote() {
  if (const int signal = core::StopSignals::received())
    channel_.request(Channel::kStop, core::stop_signal_name(signal));
  if (writer_) writer_->check();
  if (writer_ && options_.checkpoint_seconds > 0 && since_save_.elapsed().count() >= options_.checkpoint_seconds) {
    since_save_.lap();
    channel_.request(Channel::kSave);
  }
  const Channel::VoteResult tally = channel_.vote();
  save_requested_ |= (tally.requests & Channel::kSave) != 0;
  if ((tally.requests & Channel::kStop) == 0 || stop_reason_) return !stop_reason_;
  // An earlier Trainer's request may arrive after its fit has ended.
  if (!tally.why.starts_with(kOwnRequest)) stop_reason_ = tally.why;
  if (tally.why == stop_request_of(setup_)) stop_reason_ = kOwnRequest;
  return !stop_reason_;
}

void Fit::save() {
  stepper_->catch_up();
  channel_.enter("saving", false);
  if (writer_) writer_->wait();
  const core::Stopwatch pause;
  const Json values = setup_.values->gather(channel_);
  const bool needs_generators = validates() || step_ == total_steps_;
  const auto generators = needs_generators ? setup_.group.all_gather(generator_state(comm_.device())) : torch::Tensor();
  Snapshot snapshot = state_->capture(step_, position_, stepper_->window().lr);
  if (needs_generators) snapshot.state[kGenerators] = generators;
  save_pause_ = pause.elapsed();

  save_requested_ = false;
  since_save_.lap();
  const std::shared_ptr<ShareStream> shares = snapshot.shares;
  if (writer_) {
    writer_->save(std::move(snapshot), step_,
                  {{"settings", settings_},
                   {"automatic_precision", options_.precision == "auto"},
                   {"epoch", position_.epoch},
                   {"offset", position_.offset},
                   {"window", stepper_->window()},
                   {"values", values},
                   {"best", best_.save()},
                   {"pause_seconds", save_pause_.count()}},
                  stepper_->take_losses());
  }
  if (!shares) return;
  shares->close();
  save_pause_ = pause.elapsed();
  since_save_.lap();
}

void Fit::train(Loader& loader) {
  while (step_ < total_steps_ && !stop_reason_) {
    train_step(loader);
    const bool goes_on = vote();
    if (!goes_on || save_requested_ || at_epoch_end() || validates() ||
        (options_.checkpoint_steps > 0 && step_ % options_.checkpoint_steps == 0))
      save();
    report(Json::object());
  }
  channel_.enter("saving", false);
  if (writer_) writer_->wait();
}

void Fit::explain_rewind(const NotFinite& failure) {
  if (!writer_ || !logger_) throw failure;
  NotFinite cause = failure;
  try {
    writer_->wait();
  } catch (const NotFinite& earlier) {
    cause.first_loss = earlier.first_loss;  // the last save did not happen
  }
  const runs::RunDirectory& run = logger_->run();
  const auto step = runs::record_rewind_step(run, cause.first_loss);
  if (!step) throw cause;
  throw Error(cause.what(),
              fmt::format("the loss blew up after step {0}. Check the data, or run again with a lower --lr and "
                          "`--accept-change lr`, or with "
                          "`--clip-norm 1 --accept-change clip-norm`: the run then goes back to step {0}. To choose "
                          "the step yourself, use `gputrain checkpoints {1} --rewind STEP`",
                          *step, core::shell_quote(run.path().string())),
              cause.kind());
}

Trainer::Result Fit::run() {
  if (!resume()) {
    channel_.enter("the program's own code", true);
    return {false, 0, run_directory_};
  }
  const LoggedValues::Recording recording(*setup_.values, true);
  const std::int64_t first_step = step_;
  const ModelMode mode(*setup_.model, true);
  Loader loader(transfer_.dataset, sampler_,
                {comm_.rank(), comm_.size(), comm_.device(), options_.workers, position_, total_steps_ - step_});
  // A step is saved before it is evaluated, so that an interrupted evaluation costs no training.
  if (step_ > 0) report(resumed_line_);
  since_step_.lap();
  if (environment_.has("GPUTRAIN_TRIAL")) run_trial(loader);
  try {
    train(loader);
  } catch (const NotFinite& failure) {
    explain_rewind(failure);
  }
  return conclude(step_ > first_step);
}

Trainer::Result Fit::conclude(bool has_trained) {
  const bool finished = step_ == total_steps_ && reported_ && !environment_.has("GPUTRAIN_TRIAL");
  channel_.enter("saving", false);
  stepper_->optimizer().wait_for_snapshot();
  stepper_->show_average();
  channel_.from_rank_zero([&] {
    if (finished) writer_->finish(step_);
    writer_->wait();
    logger_->end(finished ? runs::State::finished : runs::State::stopped,
                 finished ? "" : "stopped by " + stop_reason_.value_or(""));
    const auto halt = stop_reason_ != kOwnRequest ? stop_reason_ : std::nullopt;
    FitSequence::of_process().record(call(), place_, {step_, finished, finish_reason_.has_value(), halt});
    if (halt && !finished && place_.number > 1)
      runs::RunDirectory(place_.run).update_status([](runs::Status& status) { status.saved_to_stop = true; });
    if (finished) {
      core::log_notice(fmt::format(
          "{} at step {}{}; the weights are in {}", has_trained ? "finished" : "nothing to train: this run finished",
          step_, finish_reason_ ? ", early, because " + *finish_reason_ : "", logger_->run().final_weights().string()));
    } else {
      core::log_notice(
          fmt::format("saved step {} and stopped, because of {}; the same command with --run-dir {} goes on", step_,
                      stop_reason_.value_or(""), core::shell_quote(place_.run.string())));
    }
    return Json();
  });
  avoid_repeated_state(comm_.device(), run_directory_);
  channel_.enter("the program's own code", true);
  return {finished, step_, run_directory_};
}

}  // namespace gputrain::train
