#include <set>
#include <thread>
#include <unistd.h>

#include "command.h"
#include "gputrain/cluster/gpu_queue.h"
#include "gputrain/core/process.h"
#include "gputrain/core/process_table.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/json.h"

namespace gputrain::app {

namespace {

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json describe_process(unsigned pid) {
  const auto facts = core::process_info(static_cast<pid_t>(pid));
  const bool yours = facts && facts->user == ::getuid();
  // Its launcher or shell has gone, and init or the user's service manager has adopted it.
  const std::string parent = facts ? core::try_read_file(fmt::format("/proc/{}/comm", facts->parent)).value_or("") : "";
  const bool leftover = yours && (facts->parent == 1 || parent == "systemd\n");
  return {{"pid", pid},
          {"user", facts ? Json(cluster::user_name(facts->user)) : Json()},
          {"yours", yours},
          {"leftover", leftover}};
}

Json time_or_null(double time) { return time > 0 ? Json(time) : Json(); }

Json describe_holder(const cluster::Ticket& run, const cluster::Gpu& gpu) {
  return {{"user", cluster::user_name(run.user)},
          {"name", run.name},
          {"since", run.started},
          {"ends", time_or_null(run.suspended ? 0 : run.ends)},
          {"preemptible", run.preemptible},
          {"idle", std::ranges::count(run.idle, gpu.uuid) > 0}};
}

Json describe_queue(const cluster::QueueState& state, const cluster::Turns& turns) {
  auto starts = cluster::expected_starts(state, core::wall_time());
  Json queue = Json::array();
  for (const cluster::Ticket* run : cluster::line_up(state)) {
    queue.push_back({{"place", queue.size() + 1},
                     {"user", cluster::user_name(run->user)},
                     {"name", run->name},
                     {"gpus", run->count},
                     {"since", run->queued},
                     {"starts", time_or_null(starts[run->id])},
                     {"preemptible", run->preemptible},
                     {"at_limit", std::ranges::count(turns.at_limit, run->id) > 0}});
  }
  return queue;
}

Json describe_card(const cluster::Gpu& gpu, const cluster::Card& card, const cluster::Ticket* holder, bool is_kept) {
  auto busy = cluster::why_not_free(gpu);
  if (!busy && card.use == cluster::Card::Use::claimed) busy = "is claimed by a gputrain run";
  if (!busy && is_kept) busy = "is kept for the queue";
  Json processes = Json::array();
  for (const unsigned pid : gpu.compute_pids.value_or(std::vector<unsigned>{}))
    processes.push_back(describe_process(pid));
  return {{"index", gpu.index},
          {"uuid", gpu.uuid},
          {"name", gpu.name},
          {"free", !busy},
          {"reason", or_null(busy)},
          {"used_bytes", or_null(gpu.used_bytes)},
          {"total_bytes", or_null(gpu.total_bytes)},
          {"utilization", or_null(gpu.utilization)},
          {"celsius", or_null(gpu.celsius)},
          {"watts", or_null(gpu.watts)},
          {"processes", processes},
          {"run", holder != nullptr ? describe_holder(*holder, gpu) : Json()}};
}

struct Machine {
  Json gpus = Json::array();
  Json queue;
};

Machine describe_machine() {
  std::vector<cluster::Ticket> tickets = cluster::TicketReader().read();
  const std::vector<cluster::Gpu> gpus = cluster::list_gpus();
  const cluster::QueueState state = cluster::survey(gpus, cluster::claimed_gpus(), std::move(tickets));
  const cluster::Turns turns = cluster::decide_turns(state);
  const auto holders = cluster::holders_of(state);
  Machine machine{.queue = describe_queue(state, turns)};
  for (std::size_t i = 0; i < gpus.size(); ++i)
    machine.gpus.push_back(describe_card(gpus[i], state.cards[i], holders[i], turns.kept[i]));
  return machine;
}

std::string ago(const Json& time) {
  return core::format_duration(Seconds(std::round(core::wall_time() - time.get<double>()))) + " ago";
}

std::string time_until(const Json& time) {
  return core::format_duration(Seconds(std::round(time.get<double>() - core::wall_time())));
}

// The name comes last, so that nothing in it can pass for another column.
std::vector<std::string> holder_cells(const Json& run) {
  if (run.is_null()) return {};
  std::vector<std::string> notes;
  if (run["preemptible"]) notes.emplace_back("preemptible");
  if (run["idle"]) notes.emplace_back("IDLE");
  return {ago(run["since"]), run["ends"].is_null() ? "?" : time_until(run["ends"]),
          notes.empty() ? "-" : core::join(notes, ", "), run["name"]};
}

std::string queue_table(const Json& queue) {
  if (queue.empty()) return "Nobody is waiting.\n";
  std::vector<std::vector<std::string>> rows = {{"PLACE", "USER", "GPUS", "SINCE", "STARTS", "NOTE", "RUN"}};
  for (const Json& run : queue) {
    const std::string wait = run["starts"].is_null() ? "" : time_until(run["starts"]);
    rows.push_back({run["place"].dump(), run["user"], run["gpus"].dump(), ago(run["since"]),
                    wait.empty()   ? "?"
                    : wait == "0s" ? "now"
                                   : "in " + wait,
                    run["preemptible"] ? "preemptible"
                    : run["at_limit"]  ? "at the limit"
                                       : "-",
                    run["name"]});
  }
  return core::format_table(rows);
}

std::string table(const Json& gpus) {
  if (gpus.empty())
    return "no NVIDIA GPU or driver on " + core::host_name() + "; on a cluster, `sinfo -o '%P %G'` lists the GPUs\n";
  const auto shown = [](const Json& value, const char* unit, double scale = 1) {
    return value.is_null() ? "?" : fmt::format("{:.0f}{}", value.get<double>() / scale, unit);
  };
  std::vector<std::vector<std::string>> rows = {
      {"GPU", "NAME", "MEMORY", "UTIL", "TEMP", "POWER", "USERS", "SINCE", "LEFT", "NOTE", "RUN"}};
  std::set<std::string> leftovers;
  for (const Json& gpu : gpus) {
    std::vector<std::string> users;
    for (const Json& process : gpu["processes"]) {
      const char* mark = process["leftover"] ? ", yours, left over" : process["yours"] ? ", yours" : "";
      users.push_back(fmt::format("{} (pid {}{})", formats::field(process, "user", std::string("unknown")),
                                  process["pid"].dump(), mark));
      if (process["leftover"]) leftovers.insert(process["pid"].dump());
    }
    const Json& run = gpu["run"];
    if (!run.is_null() &&
        std::ranges::count(gpu["processes"], run["user"], [](const Json& p) { return p["user"]; }) == 0)
      users.insert(users.begin(), run["user"]);
    rows.push_back({gpu["index"].dump(), gpu["name"],
                    shown(gpu["used_bytes"], "", 0x1p20) + " / " + shown(gpu["total_bytes"], " MiB", 0x1p20),
                    shown(gpu["utilization"], "%"), shown(gpu["celsius"], " C"), shown(gpu["watts"], " W"),
                    gpu["free"]     ? "free"
                    : users.empty() ? formats::text_field(gpu, "reason")
                                    : core::join(users, ", ")});
    rows.back() = core::concatenated(rows.back(), holder_cells(run));
  }
  const std::string pids = core::join({leftovers.begin(), leftovers.end()}, " ");
  return core::format_table(rows) +
         (pids.empty()
              ? ""
              : "\nWhat started your left-over processes has gone. If they are of no use: kill " + pids + "\n");
}

int show_gpus(cli::Arguments& arguments, const Environment& /*environment*/) {
  const bool redraw = arguments.flag("watch") && !arguments.flag("json") && ::isatty(STDOUT_FILENO) != 0;
  while (true) {
    const Machine machine = describe_machine();
    const bool only_queue = arguments.flag("queue");
    const std::string text = arguments.flag("json") ? formats::to_text(only_queue ? machine.queue : machine.gpus) + "\n"
                             : only_queue           ? queue_table(machine.queue)
                             : machine.queue.empty() ? table(machine.gpus)
                                                     : table(machine.gpus) + "\n" + queue_table(machine.queue);
    fmt::print("{}{}", redraw ? "\x1b[H\x1b[J" : "", text);
    if (std::fflush(stdout) != 0 || !arguments.flag("watch")) return 0;
    std::this_thread::sleep_for(std::chrono::seconds(2));
  }
}

}  // namespace

Subcommand gpus_command() {
  return {{.command = "gputrain gpus",
           .synopsis = "[--watch] [--queue] [--json]",
           .summary = "Show this machine's GPUs, who is using them, and who is waiting.",
           .options = {{"watch", "", "show them again every two seconds"},
                       {"queue", "", "show only the queue"},
                       kJsonOption},
           .examples = {"gputrain gpus", "gputrain gpus --watch"}},
          show_gpus};
}

}  // namespace gputrain::app
