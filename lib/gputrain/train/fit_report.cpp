// A fit's lines of metrics, and its validations.
#include "gputrain/core/log.h"
#include "gputrain/runs/metrics.h"
#include "gputrain/train/evaluation.h"
#include "gputrain/train/fit.h"
#include "gputrain/train/generators.h"
#include "gputrain/train/logged_values.h"

namespace gputrain::train {

Json Fit::training_line() {
  stepper_->catch_up();
  const MetricsWindow window = std::exchange(stepper_->window(), {});
  const auto steps = static_cast<double>(window.steps);
  Json line = {{"step", step_},
               {"epoch", position_.epoch + (position_.offset > 0 ? 1 : 0)},
               {"time", core::wall_time()},
               {"loss", window.loss_sum / window.weight},
               {"lr", window.lr},
               {"samples_per_second", static_cast<double>(window.samples) / window.seconds},
               {"step_seconds", window.seconds / steps},
               {"data_seconds", window.data_seconds / steps},
               {"compute_seconds", window.compute_seconds / steps},
               {"communication_seconds", window.communication_seconds / steps}};
  if (setup_.precision == torch::kFloat16) line["loss_scale"] = stepper_->optimizer().loss_scale().item<double>();
  if (comm_.accelerator() != nullptr) line["peak_gpu_bytes"] = comm_.accelerator()->peak_bytes();
  line.update(setup_.values->take(channel_, window.seconds));
  return line;
}

bool Fit::validate(Json& line) {
  const core::Stopwatch timer;
  const torch::Tensor generators = generator_state(comm_.device());
  const auto metrics = stop_reason_ ? std::nullopt : evaluate(setup_, validation_, [this] { return vote(); });
  if (!metrics) return false;
  if (logger_ && !validation_is_random_ && !generators.equal(generator_state(comm_.device())))
    logger_->run().describe({{"random_validation", true}});
  if (line.contains("val_samples")) return true;
  for (const auto& [name, value] : *metrics)
    line["val_" + name] = name == "samples" ? Json(std::llround(value)) : Json(value);
  line["val_seconds"] = timer.elapsed().count();
  return true;
}

void Fit::follow_best(const Trainer::Metrics& metrics) {
  const auto goal = best_.goal_among(metrics);
  const auto usual = default_goal(metrics);
  const bool is_default = goal && usual && goal->text() == usual->text();
  if (logger_ && !std::exchange(has_named_goal_, true)) {
    if (goal) logger_->run().describe({{"best", {{"metric", goal->name}, {"goal", goal->is_max ? "max" : "min"}}}});
    if (!goal) {
      core::log_warning(
          "no best.safetensors is written, since nothing says what is best among " + metric_names(metrics),
          "set --best-metric, or TrainerOptions::best_metric, to NAME:max or NAME:min");
    } else if (!is_default) {
      core::log_notice(fmt::format("best.safetensors has the weights with the {} val_{}",
                                   goal->is_max ? "highest" : "lowest", goal->name));
    }
  }
  if (!goal) return;
  const double value = metrics.at(goal->name);
  if (logger_ && std::isnan(value))
    core::log_warning(
        fmt::format("val_{} is not finite at step {}, so that step cannot be the best", goal->name, step_));
  if (writer_) writer_->offer_as_best(step_, goal->score(value), is_default ? "" : goal->text());
  // A longer run would not have validated this step, and one that is extended must come out the same.
  if (!is_validation_step()) return;
  const auto reason = best_.add(step_, *goal, value);
  if (reason && step_ < total_steps_) finish_early(*reason, false);
}

void Fit::report(const Json& written) {
  const bool is_validated = validates();
  if (written.empty() && !is_validated && !at_epoch_end() && step_ % options_.log_every != 0) return;
  const double seconds = stepper_->window().seconds;
  Json line = training_line();
  if (!written.empty()) line = written;
  if (is_validated) stepper_->show_average();
  if (is_validated && (!line.contains("val_samples") || validation_is_random_)) {
    reported_ = validate(line);
    if (!reported_) return;  // the checkpoint of this step is there, and the next attempt validates it
  }
  const auto write_line = [&] {
    if (!logger_ || line == written) return;
    if (!written.empty()) runs::rewind_metrics(logger_->run(), step_ - 1);
    logger_->log(line, seconds);
  };
  if (!is_validated) return write_line();
  Trainer::Metrics metrics;
  for (const auto& [name, value] : line.items()) {
    if (name.starts_with("val_") && name != "val_seconds")
      metrics[name.substr(4)] = value.is_number() ? value.get<double>() : NAN;
  }
  // The line waits for what the callbacks log.
  try {
    follow_best(metrics);
    run_callbacks([&] {
      for (const auto& callback : setup_.on_evaluation) callback(step_, metrics);
    });
    line.update(setup_.values->take(channel_, seconds));
  } catch (...) {
    write_line();
    throw;
  }
  write_line();
  since_step_.lap();
}

}  // namespace gputrain::train
