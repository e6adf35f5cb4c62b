#include "gputrain/launch/controller/gpu_holding.h"

#include <fmt/ranges.h>

#include "gputrain/core/log.h"

namespace gputrain::launch {

namespace {

double expected_end(const runs::Status& status, std::optional<double> deadline) {
  const double left = static_cast<double>(status.total_steps - status.step) * status.step_seconds;
  if (left <= 0) return deadline.value_or(0);
  const double end = std::round(status.updated + left);
  return std::min(end, deadline.value_or(end));
}

}  // namespace

void GpuHolding::tick(StopMonitor& stops) {
  if (place_ == nullptr || place_->ticket().cards.empty() || since_tick_.elapsed() < Seconds(0.5)) return;
  since_tick_.lap();
  constexpr Seconds kSamplePause(30);
  if (since_sample_.elapsed() > std::min(kSamplePause, request_.idle_after / 4)) find_idle_cards();
  if (run_ != nullptr) {
    const runs::Status status = run_->status();
    place_->ticket().ends = expected_end(status, request_.deadline);
    if (place_->ticket().preemptible) offer_cards(status, stops);
  }
  place_->post();
}

void GpuHolding::find_idle_cards() {
  since_sample_.lap();
  cluster::Ticket& ticket = place_->ticket();
  std::vector<std::string> idle;
  std::vector<int> numbers;
  try {
    for (const cluster::Gpu& gpu : cluster::list_gpus()) {
      if (std::ranges::count(ticket.cards, gpu.uuid) == 0) continue;
      if (gpu.utilization != 0U) last_busy_[gpu.uuid] = age_.elapsed();
      if (age_.elapsed() - last_busy_[gpu.uuid] < request_.idle_after) continue;
      idle.push_back(gpu.uuid);
      numbers.push_back(gpu.index);
    }
  } catch (const Error&) {
    return;  // whether the run can go on without an answer from the driver is for its ranks to say
  }
  if (std::exchange(ticket.idle, idle) == idle) return;
  const std::string reason =
      idle.empty()
          ? ""
          : fmt::format("{} {} {} been idle for over {}", idle.size() > 1 ? "GPUs" : "GPU", fmt::join(numbers, ", "),
                        idle.size() > 1 ? "have" : "has", core::format_duration(request_.idle_after));
  if (idle.empty()) {
    core::log_notice("the GPUs are working again");
  } else {
    core::log_warning(reason, "other users cannot have what this run holds, so stop it if you no longer need it");
  }
  if (run_ == nullptr) return;
  run_->update_status([&](runs::Status& status) {
    if (status.state == runs::State::running) status.reason = reason;
  });
}

void GpuHolding::stop_offering(const std::string& why) {
  core::log_warning(why + ", so it keeps its GPUs like a run that is not preemptible", kHowToResume);
  place_->ticket().preemptible = place_->ticket().leaving = false;
}

void GpuHolding::offer_cards(const runs::Status& status, StopMonitor& stops) {
  // Enough for a slow start or a slow save. After that, the waiters should look elsewhere.
  constexpr Seconds kPatience(600);
  cluster::Ticket& ticket = place_->ticket();
  if (ticket.leaving) {
    if (since_asked_.elapsed() > kPatience) stop_offering("the program does not stop");
    return;
  }
  if (!status.resumable) {
    if (age_.elapsed() > kPatience) stop_offering("the program has not asked for a checkpoint to resume from");
    return;
  }
  if (stops.cause() != StopCause::none) return;
  try {
    const auto user = place_->wanted_by();
    ticket.leaving = user && stops.give_way(fmt::format("{}'s turn on the GPUs", cluster::user_name(*user)));
    since_asked_.lap();
  } catch (const Error&) {
    return;  // no waiter can start either while the driver does not answer
  }
}

}  // namespace gputrain::launch
