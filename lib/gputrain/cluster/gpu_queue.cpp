#include "gputrain/cluster/gpu_queue.h"

#include <algorithm>
#include <fmt/format.h>
#include <pwd.h>
#include <thread>
#include <unistd.h>

#include "gputrain/core/process.h"
#include "gputrain/core/process_table.h"
#include "gputrain/core/text.h"

namespace gputrain::cluster {

QueueState survey(const std::vector<Gpu>& gpus, const std::set<std::string>& claimed, std::vector<Ticket> tickets) {
  QueueState state;
  for (const Gpu& gpu : gpus) {
    Card& card = state.cards.emplace_back(Card{gpu.uuid});
    card.use = claimed.contains(gpu.uuid) ? Card::Use::claimed : why_not_free(gpu) ? Card::Use::other : Card::Use::free;
    if (!gpu.compute_pids || gpu.compute_pids->empty()) continue;
    if (const auto process = core::process_info(static_cast<pid_t>(gpu.compute_pids->front())))
      card.user = process->user;
  }
  std::erase_if(tickets, [&](const Ticket& ticket) {
    return std::ranges::find_first_of(ticket.cards, gpus, {}, {}, &Gpu::uuid) == ticket.cards.end();
  });
  state.tickets = std::move(tickets);
  return state;
}

std::string user_name(uid_t user) {
  const passwd* account = ::getpwuid(user);
  return account != nullptr ? account->pw_name : std::to_string(user);
}

QueuePlace::QueuePlace(GpuRequest request, Ticket terms, const Environment& environment)
    : request_(std::move(request)),
      environment_(environment),
      ticket_(std::move(terms)),
      deadline_(ticket_.ends),
      gpus_(list_gpus_for(request_, environment)) {
  ticket_.user = ::geteuid();
  join();
  if (!ticket_.cards.empty() && !ticket_.preemptible && ticket_.limit > 0 && ticket_.count > ticket_.limit) {
    throw InputError(fmt::format("{} requested, but each user may hold only {} on {}",
                                 core::counted(ticket_.count, "GPU"), ticket_.limit, core::host_name()),
                     "ask for fewer, or add --preemptible to borrow idle ones");
  }
}

void QueuePlace::join() {
  const GpuDemand demand = demand_of(request_, gpus_, environment_);
  ticket_.cards = demand.cards;
  ticket_.count = demand.count;
  ticket_.takes_all = request_.count == GpuRequest::kAll;
  ticket_.queued = core::wall_time();
  ticket_.ends = deadline_;
  ticket_.started = 0;
  ticket_.overtaken = 0;
  ticket_.leaving = was_wanted_ = false;
  ticket_.idle.clear();
  if (!ticket_.cards.empty() && !file_) ticket_.id = file_.emplace().id();
  post();
}

void QueuePlace::queue_again() {
  // Another number of ranks would not give the same result.
  if (ticket_.takes_all) request_.count = static_cast<int>(ticket_.cards.size());
  ticket_.work_left = std::max(ticket_.ends - core::wall_time(), 0.0);
  join();
}

void QueuePlace::post() {
  if (file_) file_->post(ticket_);
}

Seconds QueuePlace::pause() const { return Seconds(place_ <= std::ssize(gpus_) ? 0.5 : 1); }

QueueState QueuePlace::look() {
  post();
  // In this order, a run that is just starting is seen twice at worst, and never missed.
  std::vector<Ticket> tickets = reader_.read();
  std::erase_if(tickets, [&](const Ticket& ticket) { return ticket.id == ticket_.id; });
  tickets.push_back(ticket_);
  const std::set<std::string> all_claimed = claimed_gpus();
  std::set<std::string> claimed;
  for (const Gpu& gpu : gpus_) {
    if (all_claimed.contains(gpu.uuid)) claimed.insert(gpu.uuid);
  }
  // Asking the driver is the dearest part, so a waiter far back does it only when something has happened.
  constexpr Seconds kMaxDriverAge(10);
  const bool may_be_next = place_ <= std::ssize(gpus_) || others_are_starting_;
  if (claimed != claimed_ || (may_be_next && claimed.size() < gpus_.size()) ||
      since_driver_.elapsed() > kMaxDriverAge) {
    gpus_ = list_gpus();
    since_driver_.lap();
  }
  claimed_ = claimed;
  QueueState state = survey(gpus_, claimed_, std::move(tickets));
  no_shows_.remove_from(state, ticket_.id);
  return state;
}

void QueuePlace::count_overtakes(const QueueState& state) {
  const auto before = std::exchange(holders_, {});
  for (const Ticket* holder : holders_of(state)) {
    if (holder == nullptr || holder->started < ticket_.queued) continue;
    const std::pair start(holder->id, holder->started);
    if (holders_.insert(start).second && !before.contains(start)) ticket_.overtaken = overtakes_after(ticket_, *holder);
  }
}

GpusBusy QueuePlace::over_limit(const QueueState& state) const {
  return {fmt::format("{} requested, but each user may hold only {} on {}, and you hold {}",
                      core::counted(ticket_.count, "GPU"), ticket_.limit, core::host_name(),
                      cards_within_limit(state, ticket_.user)),
          "add --wait to start when one of your runs has ended, or --preemptible to borrow idle GPUs"};
}

GpuChoice QueuePlace::take() {
  if (!file_) return choose_gpus(request_, gpus_, environment_);
  const QueueState state = look();
  const Turns turns = decide_turns(state);
  count_overtakes(state);
  no_shows_.observe(state, turns, ticket_.id, age_.elapsed().count());
  const auto line = line_up(state);
  place_ = static_cast<int>(std::ranges::find(line, ticket_.id, &Ticket::id) - line.begin()) + 1;
  others_are_starting_ = !turns.starts.empty();
  if (std::ranges::count(turns.at_limit, ticket_.id) > 0) throw over_limit(state);

  const auto turn = turns.starts.find(ticket_.id);
  const bool is_forced = request_.force && names_gpus(request_, environment_);
  std::map<std::string, std::string> barred;
  for (int i = 0; i < std::ssize(state.cards); ++i) {
    if (turn != turns.starts.end() && std::ranges::count(turn->second, i) > 0) continue;
    if (state.cards[i].use == Card::Use::claimed) {
      barred[state.cards[i].uuid] = kClaimedByOther;
    } else if (turn != turns.starts.end() || (turns.kept[i] && !is_forced)) {
      barred[state.cards[i].uuid] = "is kept for a run that is ahead in the queue";
    }
  }
  // What the driver said a while ago is good enough for waiting, but not for starting.
  if (turn != turns.starts.end()) gpus_ = list_gpus();
  GpuChoice choice = choose_gpus(request_, gpus_, environment_, barred);
  ticket_.cards.clear();
  for (const auto& card : choice.cards) {
    if (card) ticket_.cards.push_back(card->uuid);
  }
  ticket_.started = core::wall_time();
  place_ = 0;
  post();
  return choice;
}

GpuChoice QueuePlace::take_now() {
  // Enough to get past a user whose waiters do not take their turns.
  constexpr Seconds kPatience(2.5 * NoShows::kGraceSeconds);
  for (const core::Stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    try {
      return take();
    } catch (const GpusBusy&) {
      if (!others_are_starting_ || waited.elapsed() > kPatience) throw;
    }
  }
}

std::optional<uid_t> QueuePlace::wanted_by() {
  if (!file_) return std::nullopt;
  const QueueState state = look();
  const Turns turns = decide_turns(state);
  no_shows_.observe(state, turns, ticket_.id, age_.elapsed().count());
  const auto found = turns.give_back.find(ticket_.id);
  const bool is_wanted = found != turns.give_back.end();
  // One look may have caught another run between its claim and its ticket.
  return std::exchange(was_wanted_, is_wanted) && is_wanted ? std::optional(found->second) : std::nullopt;
}

}  // namespace gputrain::cluster
