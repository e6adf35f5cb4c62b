#include "gputrain/launch/controller/launcher.h"

#include "gputrain/core/console_queue.h"
#include "gputrain/core/installation.h"
#include "gputrain/core/log.h"
#include "gputrain/core/process_table.h"
#include "gputrain/launch/controller/allocation.h"
#include "gputrain/launch/controller/controller.h"
#include "gputrain/launch/controller/gpu_holding.h"
#include "gputrain/launch/controller/run_name.h"
#include "gputrain/launch/login_node.h"
#include "gputrain/launch/own_launcher.h"

namespace gputrain::launch {

namespace {

// A launcher without rank 0 leaves the run's records to the one that has it.
int follow(const RunRequest& request, const runs::RunDirectory& run, Allocation& allocation,
           const Environment& environment) {
  core::make_directories(run.logs());
  StopMonitor stops(request, nullptr, environment, std::nullopt);

  if (!allocation.wait_for_gpus(stops, nullptr)) return kExitStopped;
  Console console(run.logs(), request.label);
  for (int restarts = 0;; ++restarts) {
    const Layout layout = allocation.layout(run, restarts);
    GpuHolding holding(allocation.queue_place(), request, nullptr);
    const Outcome outcome = run_ranks(layout, request, console, stops, [&] { holding.tick(stops); });
    const AttemptEnd ending{
        .outcome = outcome, .cause = stops.cause(), .signal = stops.signal(), .restarts_done = restarts};
    if (decide_next_step(ending, request.max_attempts, request.max_restarts).next != Decision::Next::restart)
      return outcome.code;
  }
}

LauncherCopies copies_of(const RunRequest& request, const cluster::Placement& place, const Environment& environment) {
  const int hosts = static_cast<int>(place.hosts.size());
  if (spreads_over_allocation(request, place, environment)) return {hosts, true};
  return {place.is_rank() && place.world_size > 1 ? place.world_size : request.nodes, false};
}

}  // namespace

int run_program(const RunRequest& request, Environment environment) {
  // It said where the job might go. Every question from here is for the cluster where it went.
  if (environment.has("SLURM_PROCID")) environment.erase("SLURM_CLUSTERS");
  const cluster::Placement place = cluster::locate(environment, core::host_name());
  const bool is_controller = place.rank == 0 && request.node_rank == 0;
  // Detaching forks, which a thread would not survive, and leaves no console behind.
  const auto console = request.detach && is_controller ? nullptr : std::make_unique<core::ConsoleQueue>();
  if (place.context == cluster::Context::local) check_host_may_train(request, environment);
  if (request.container.empty()) core::require_program(request.program[0], core::with_own_programs(environment));
  check_own_launcher(request, copies_of(request, place, environment), environment);
  if (is_controller && !request.traits.wrapped_launcher.empty())
    core::log_notice(
        fmt::format("the script calls {}, so it is started once on each node", request.traits.wrapped_launcher));
  Allocation allocation(request, place, environment);
  const runs::RunDirectory run = choose_run_directory(request, place, environment);
  allocation.show_as(run);
  core::adopt_orphans();
  if (!is_controller) return follow(request, run, allocation, environment);
  return Controller(request, run, allocation, environment).run();
}

}  // namespace gputrain::launch
