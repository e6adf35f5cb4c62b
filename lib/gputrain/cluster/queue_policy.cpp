#include "gputrain/cluster/queue_policy.h"

#include <algorithm>
#include <limits>
#include <tuple>

namespace gputrain::cluster {

namespace {

bool lists(const std::vector<std::string>& cards, const std::string& uuid) {
  return std::ranges::find(cards, uuid) != cards.end();
}

struct Share {
  int held = 0;
  int within_limit = 0;
  /// One of the user's waiters has been served in this round.
  bool served = false;
};

struct Waiter {
  const Ticket* ticket;
  Share* share;

  bool is_overdue() const { return ticket->overtaken >= kMaxOvertakes && !ticket->preemptible && !share->served; }
  /// The waiter takes borrowed cards from users who hold more than this. A preemptible one counts what it asks for too,
  /// or else the run that it displaces would have the right to displace it in turn.
  int standing() const { return is_overdue() ? -1 : share->held + (ticket->preemptible ? ticket->count : 0); }
  int allowance() const {
    const bool is_limited = ticket->limit > 0 && !ticket->preemptible;
    return is_limited ? ticket->limit - share->within_limit : std::numeric_limits<int>::max();
  }
  auto rank() const {
    return std::tuple(standing(), !ticket->preemptible, ticket->queued, std::string_view(ticket->id));
  }
  void serve(int cards) const {
    share->held += cards;
    share->within_limit += ticket->preemptible ? 0 : cards;
    share->served = true;
  }
};

// One pass over the waiters, in their order.
class Round {
 public:
  explicit Round(const QueueState& state) {
    const std::vector<const Ticket*> holders = holders_of(state);
    for (std::size_t i = 0; i < holders.size(); ++i) {
      const Card& card = state.cards[i];
      const Ticket* holder = holders[i];
      slots_.push_back({.card = &card, .holder = holder, .is_coming = holder && holder->leaving && !holder->suspended});
      const std::optional<uid_t> user = holder != nullptr ? holder->user : card.user;
      if (!user || card.use == Card::Use::free || slots_.back().is_coming) continue;
      ++shares_[*user].held;
      if (holder == nullptr || !holder->preemptible) ++shares_[*user].within_limit;
    }
    for (const Ticket& ticket : state.tickets) {
      if (ticket.waits() && !ticket.suspended) waiters_.push_back({&ticket, &shares_[ticket.user]});
    }
  }

  const Share& share_of(uid_t user) { return shares_[user]; }

  std::optional<Waiter> next() {
    const auto first = std::ranges::min_element(waiters_, {}, &Waiter::rank);
    if (first == waiters_.end()) return std::nullopt;
    const Waiter waiter = *first;
    waiters_.erase(first);
    return waiter;
  }

  Turns decide() {
    while (const auto waiter = next()) consider(*waiter);
    for (const Slot& slot : slots_) turns_.kept.push_back(slot.is_given || slot.kept_for.has_value());
    return turns_;
  }

 private:
  struct Slot {
    const Card* card;
    const Ticket* holder;
    /// Its holder is giving it back.
    bool is_coming = false;
    bool is_given = false;
    /// The user of a request that is gathering its cards.
    std::optional<uid_t> kept_for;

    bool is_free() const { return card->use == Card::Use::free; }
    /// Keeping cards for a request that also needs a forgotten one would waste them for days.
    bool will_be_free() const {
      return card->use != Card::Use::other && !(holder && (holder->suspended || lists(holder->idle, card->uuid)));
    }
  };

  void consider(const Waiter& waiter) {
    const Ticket& ticket = *waiter.ticket;
    if (waiter.allowance() < ticket.count) return turns_.at_limit.push_back(ticket.id);
    std::vector<int> open;
    int reachable = 0;
    for (int i = 0; i < std::ssize(slots_); ++i) {
      const Slot& slot = slots_[i];
      if (!lists(ticket.cards, slot.card->uuid)) continue;
      reachable += slot.will_be_free() ? 1 : 0;
      // A user's own run would not give the card back.
      const bool may_borrow = ticket.preemptible && slot.kept_for != ticket.user;
      if (!slot.is_given && (!slot.kept_for || may_borrow)) open.push_back(i);
    }
    std::vector<int> cards;
    std::ranges::copy_if(open, std::back_inserter(cards), [&](int i) { return slots_[i].is_free(); });
    const bool starts = std::ssize(cards) >= ticket.count;
    if (starts || reclaim(waiter, open, cards)) {
      cards.resize(std::min<std::size_t>(cards.size(), starts && ticket.takes_all ? waiter.allowance() : ticket.count));
      for (const int i : cards) slots_[i].is_given = true;
      waiter.serve(static_cast<int>(cards.size()));
      if (starts) turns_.starts[ticket.id] = cards;
    } else if (!ticket.preemptible && reachable >= ticket.count) {
      for (const int i : open) slots_[i].kept_for = ticket.user;
    }
  }

  // Adds borrowed cards to `cards`, but disturbs no run unless the waiter then has enough.
  bool reclaim(const Waiter& waiter, const std::vector<int>& open, std::vector<int>& cards) {
    std::ranges::copy_if(open, std::back_inserter(cards), [&](int i) { return slots_[i].is_coming; });
    std::vector<const Ticket*> borrowers;
    for (const int i : open) {
      const Ticket* holder = slots_[i].holder;
      if (holder && holder->preemptible && !holder->suspended && !slots_[i].is_coming) borrowers.push_back(holder);
    }
    std::map<uid_t, int> returned;
    std::vector<const Ticket*> chosen;
    const auto held = [&](const Ticket* run) { return shares_[run->user].held - returned[run->user]; };
    while (std::ssize(cards) < waiter.ticket->count) {
      // The newest run of the user who holds the most.
      const auto found = std::ranges::max_element(
          borrowers, {}, [&](const Ticket* run) { return std::tuple(held(run), run->started, run->id); });
      if (found == borrowers.end() || held(*found) <= waiter.standing()) return false;
      const Ticket* run = chosen.emplace_back(*found);
      std::erase(borrowers, run);
      returned[run->user] += static_cast<int>(std::ranges::count(slots_, run, &Slot::holder));
      std::ranges::copy_if(open, std::back_inserter(cards), [&](int i) { return slots_[i].holder == run; });
    }
    for (const Ticket* run : chosen) turns_.give_back[run->id] = waiter.ticket->user;
    for (Slot& slot : slots_) slot.is_coming |= std::ranges::count(chosen, slot.holder) > 0;
    for (const auto& [user, count] : returned) shares_[user].held -= count;
    return true;
  }

  std::vector<Slot> slots_;
  std::map<uid_t, Share> shares_;
  std::vector<Waiter> waiters_;
  Turns turns_;
};

void end_run(QueueState& state, const std::string& id) {
  const std::vector<const Ticket*> holders = holders_of(state);
  for (std::size_t i = 0; i < holders.size(); ++i) {
    if (holders[i] != nullptr && holders[i]->id == id) state.cards[i] = {state.cards[i].uuid};
  }
  std::erase_if(state.tickets, [&](const Ticket& ticket) { return ticket.id == id; });
}

void start_run(QueueState& state, const std::string& id, const std::vector<int>& cards, double now) {
  Ticket& ticket = *std::ranges::find(state.tickets, id, &Ticket::id);
  ticket.started = now;
  if (ticket.work_left > 0 && (ticket.ends == 0 || now + ticket.work_left < ticket.ends))
    ticket.ends = now + ticket.work_left;
  ticket.cards.clear();
  for (const int i : cards) {
    state.cards[i].use = Card::Use::claimed;
    ticket.cards.push_back(state.cards[i].uuid);
  }
}

}  // namespace

Turns decide_turns(const QueueState& state) { return Round(state).decide(); }

int overtakes_after(const Ticket& waiter, const Ticket& starter) {
  const bool is_rival = std::ranges::any_of(starter.cards, [&](const auto& uuid) { return lists(waiter.cards, uuid); });
  if (waiter.count == 1 || waiter.preemptible || !is_rival) return waiter.overtaken;
  if (starter.queued > waiter.queued) return std::min(waiter.overtaken + 1, kMaxOvertakes);
  // The user has had a turn. Otherwise all the runs of a sweep would go first together.
  return starter.user == waiter.user && !starter.preemptible ? 0 : waiter.overtaken;
}

std::vector<const Ticket*> holders_of(const QueueState& state) {
  std::vector<const Ticket*> holders;
  for (const Card& card : state.cards) {
    // If two say that they hold the card, the owner of its processes is believed.
    const auto rank = [&](const Ticket& run) { return std::tuple(run.user != card.user, run.started, run.id); };
    const Ticket* holder = nullptr;
    for (const Ticket& run : state.tickets) {
      if (card.use != Card::Use::claimed || run.waits() || !lists(run.cards, card.uuid)) continue;
      if (holder == nullptr || rank(run) < rank(*holder)) holder = &run;
    }
    holders.push_back(holder);
  }
  return holders;
}

int cards_within_limit(const QueueState& state, uid_t user) { return Round(state).share_of(user).within_limit; }

std::vector<const Ticket*> line_up(const QueueState& state) {
  std::vector<const Ticket*> line;
  std::vector<const Ticket*> at_limit;
  Round round(state);
  while (const auto waiter = round.next()) {
    (waiter->allowance() < waiter->ticket->count ? at_limit : line).push_back(waiter->ticket);
    waiter->serve(waiter->ticket->count);
  }
  line.insert(line.end(), at_limit.begin(), at_limit.end());
  return line;
}

std::map<std::string, double> expected_starts(QueueState state, double now) {
  std::map<std::string, double> starts;
  while (true) {
    const Turns turns = decide_turns(state);
    for (const auto& [id, cards] : turns.starts) {
      start_run(state, id, cards, now);
      starts[id] = now;
    }
    const Ticket* first = nullptr;
    const auto end_of = [&](const Ticket& run) {
      return run.leaving || turns.give_back.contains(run.id) ? now : run.ends;
    };
    for (const Ticket& run : state.tickets) {
      if (run.waits() || run.suspended || end_of(run) == 0) continue;
      if (first == nullptr || end_of(run) < end_of(*first)) first = &run;
    }
    if (first == nullptr) return starts;
    now = std::max(now, end_of(*first));
    end_run(state, std::string(first->id));
  }
}

void NoShows::observe(const QueueState& state, const Turns& turns, const std::string& own, double now) {
  // Long enough that a preemptible run which gave way in vain gets real work done.
  constexpr double kMemorySeconds = 600;
  std::erase_if(misses_, [&](const Miss& miss) { return now - miss.time > kMemorySeconds; });
  std::map<int, double> offered;
  for (const auto& [id, cards] : turns.starts) {
    if (id == own) continue;
    const auto since = [&](int card) { return offered_since_.try_emplace(card, now).first->second; };
    if (std::ranges::all_of(cards, [&](int card) { return now - since(card) > kGraceSeconds; })) {
      misses_.push_back({id, std::ranges::find(state.tickets, id, &Ticket::id)->user, now});
    } else {
      for (const int card : cards) offered[card] = since(card);
    }
  }
  offered_since_ = offered;
}

void NoShows::remove_from(QueueState& state, const std::string& own) const {
  // One miss may be an accident. After two, none of that user's tickets is believed.
  std::erase_if(state.tickets, [&](const Ticket& ticket) {
    return ticket.waits() && ticket.id != own &&
           (std::ranges::count(misses_, ticket.id, &Miss::id) > 0 ||
            std::ranges::count(misses_, ticket.user, &Miss::user) > 1);
  });
}

}  // namespace gputrain::cluster
