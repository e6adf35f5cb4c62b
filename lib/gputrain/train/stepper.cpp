#include "gputrain/train/stepper.h"

#include "gputrain/core/log.h"
#include "gputrain/device/streams.h"

namespace gputrain::train {

namespace {

// With a loss scale, a step whose loss overflows is skipped, and only a long run of them is a fault.
constexpr int kToleratedOverflows = 30;
// The scale starts at 65536 and halves at each skipped step. No sound gradient needs it this small.
constexpr double kSmallestLossScale = 1.0 / 65536;

// How far the host may run ahead of a GPU. One step would leave the GPU idle while the host wakes up.
constexpr std::size_t kStepsAhead = 2;
// The spans between the marks of an eager step.
enum Span : std::size_t { kForwardAndBackward, kReduce, kUpdate, kPublish };

}  // namespace

Stepper::Stepper(const Setup& setup, data::Expand expand, BatchShapes shapes)
    : setup_(setup), comm_(setup.group.communicator()), step_(setup, std::move(expand)) {
  if (!setup.options.graph) return;
  if (comm_.accelerator() != nullptr) {
    graph_.emplace(setup, step_, shapes);
  } else if (comm_.rank() == 0) {
    core::log_notice("a graph needs a GPU, and this run is on the CPU; going on eagerly");
  }
}

Stepper::Mark Stepper::mark() const {
  Mark now{clock_.elapsed().count()};
  const torch::Device place = comm_.device();
  if (!place.is_cpu())
    now.event.emplace(place.type(), c10::EventFlag::BACKEND_DEFAULT).record(device::current_stream(place));
  return now;
}

void Stepper::run_eagerly(const StepInput& input, Result& result) {
  step_.prepare(input);
  result.marks.push_back(mark());
  step_.compute_gradients(input);
  optimizer().wait_for_snapshot();
  result.marks.push_back(mark());
  const StepTotals reduced = step_.reduce();
  result.marks.push_back(mark());
  step_.update(reduced);
  result.marks.push_back(mark());
  step_.publish();
  result.totals = reduced.totals.to(torch::kCPU, /*non_blocking=*/true);
  result.marks.push_back(mark());
}

void Stepper::step(const StepInput& input, Seconds waited_for_data) {
  show_average(false);
  Result result{input.number, waited_for_data.count()};
  switch (graph_ ? graph_->plan(input) : StepGraph::Plan::eager) {
    case StepGraph::Plan::eager:
      run_eagerly(input, result);
      break;
    case StepGraph::Plan::warm_up:
      graph_->warm_up(input, [&] {
        run_eagerly(input, result);
        return result.totals;
      });
      break;
    case StepGraph::Plan::replay:
      result.marks.push_back(mark());
      result.totals = graph_->replay(input).to(torch::kCPU, /*non_blocking=*/true);
      result.marks.push_back(mark());
  }
  unread_.push_back(std::move(result));
  window_.samples += input.samples;
  window_.lr = input.lr;
  read_results(comm_.device().is_cpu() ? 0 : kStepsAhead);
}

void Stepper::read_results(std::size_t leave) {
  for (; unread_.size() > leave; unread_.pop_front()) {
    const Result& result = unread_.front();
    const auto& marks = result.marks;
    if (marks.back().event) {
      const comm::Channel::Waiting waiting(comm_.channel());
      marks.back().event->synchronize();
    }
    const auto span = [&](Span from) {
      if (from + 1 >= marks.size()) return 0.0;
      constexpr double kMillisecond = 1e-3;
      return marks[from].event ? marks[from].event->elapsedTime(*marks[from + 1].event) * kMillisecond
                               : marks[from + 1].host - marks[from].host;
    };
    const double computing = span(kForwardAndBackward) + span(kUpdate);
    ++window_.steps;
    window_.data_seconds += result.data_seconds;
    window_.compute_seconds += computing;
    window_.communication_seconds += span(kReduce) + span(kPublish);
    comm_.channel().add_busy(result.data_seconds + computing);
    add_loss(result);
  }
}

void Stepper::add_loss(const Result& result) {
  const auto stop = [&](const auto& error) {
    if (comm_.rank() != 0) comm_.barrier();  // all see it, so one tells
    throw error;
  };
  const bool scales_loss = setup_.precision == torch::kFloat16;
  const double* totals = result.totals.const_data_ptr<double>();
  const double loss = totals[StepTotals::kLossSum];
  if (!std::isfinite(loss)) {
    if (++bad_losses_ <= (scales_loss ? kToleratedOverflows : 0)) return;
    stop(NotFinite(
        fmt::format("the loss is {} at step {}", std::isnan(loss) ? "not a number" : "infinite", result.number),
        losses_ ? losses_->first : loss));
  }
  if (scales_loss && totals[StepTotals::kLossScale] < kSmallestLossScale) {
    stop(Error(
        fmt::format("the gradients overflow in fp16 with any loss scale, so the weights have stopped changing at "
                    "step {}; the checkpoints so far are untouched",
                    result.number),
        "go on with --precision bf16 or fp32, and --accept-change precision; if the gradients are not finite there "
        "either, look for a square root, logarithm or division at zero",
        Error::Kind::permanent));
  }
  bad_losses_ = 0;
  window_.loss_sum += loss;
  window_.weight += totals[StepTotals::kWeight];
  if (totals[StepTotals::kWeight] <= 0) return;
  const double mean = loss / totals[StepTotals::kWeight];
  if (!losses_) losses_ = {.first = mean};
  losses_->mean += (mean - losses_->mean) / ++loss_count_;
}

std::optional<runs::Losses> Stepper::take_losses() {
  loss_count_ = 0;
  return std::exchange(losses_, std::nullopt);
}

}  // namespace gputrain::train
