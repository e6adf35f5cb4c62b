#pragma once

#include <c10/core/Event.h>
#include <deque>
#include <optional>

#include "gputrain/core/clock.h"
#include "gputrain/core/error.h"
#include "gputrain/runs/divergence.h"
#include "gputrain/train/step_graph.h"

namespace gputrain::train {

/// What the steps since the last line of metrics add up to.
struct MetricsWindow {
  double loss_sum = 0;
  double weight = 0;
  std::int64_t samples = 0;
  std::int64_t steps = 0;
  double lr = 0;
  double seconds = 0;
  double data_seconds = 0;
  double compute_seconds = 0;
  double communication_seconds = 0;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(MetricsWindow, loss_sum, weight, samples, steps, lr, seconds,
                                                data_seconds, compute_seconds, communication_seconds)

/// The loss, or the weights, are no longer finite.
class NotFinite : public Error {
 public:
  NotFinite(const std::string& problem, double first)
      : Error(problem + "; the checkpoints so far are untouched",
              "check the data, or go on from the last checkpoint with a lower --lr and `--accept-change lr`, or with "
              "`--clip-norm 1 --accept-change clip-norm`",
              Kind::permanent),
        first_loss(first) {}

  /// That of the step after the last checkpoint.
  double first_loss;
};

/// Makes training steps. On a GPU it reads each one's loss two steps late, so the host stays ahead, but not far.
class Stepper {
 public:
  Stepper(const Setup& setup, data::Expand expand, BatchShapes shapes);

  const UpdateStrategy& strategy() const { return step_.strategy(); }
  Replica& replica() { return step_.replica(); }
  Optimizer& optimizer() { return step_.optimizer(); }
  WeightAverage* average() { return step_.average(); }
  /// Gives the model the average of its weights, if there is one, until the next step or save. All ranks call it.
  void show_average(bool shown = true) { step_.show_average(shown); }
  MetricsWindow& window() { return window_; }

  /// Throws, here or in a later call, if a loss is not finite.
  void step(const StepInput& input, Seconds waited_for_data);
  void end_epoch() {
    if (graph_) graph_->end_epoch();
  }
  /// Waits for the device, and adds all steps so far to the window.
  void catch_up() { read_results(0); }
  /// Those read since the last call, if any was finite.
  std::optional<runs::Losses> take_losses();

 private:
  /// A point in the work of the device, or on the CPU of the host.
  struct Mark {
    double host = 0;
    std::optional<c10::Event> event;
  };
  struct Result {
    std::int64_t number = 0;
    double data_seconds = 0;
    torch::Tensor totals;  ///< On the host, once the last mark is reached.
    /// Before the forward pass, and after each of backward, reduce, update and publish. A replay has only its two ends.
    std::vector<Mark> marks;
  };

  Mark mark() const;
  void run_eagerly(const StepInput& input, Result& result);
  void read_results(std::size_t leave);
  void add_loss(const Result& result);

  const Setup& setup_;
  comm::Communicator& comm_;
  TrainingStep step_;
  std::optional<StepGraph> graph_;
  core::Stopwatch clock_;
  std::deque<Result> unread_;
  MetricsWindow window_;
  int bad_losses_ = 0;
  std::optional<runs::Losses> losses_;
  double loss_count_ = 0;
};

}  // namespace gputrain::train
