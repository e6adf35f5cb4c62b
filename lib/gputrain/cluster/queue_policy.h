#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gputrain/cluster/ticket.h"

namespace gputrain::cluster {

// Whose turn it is. Every launcher works this out for itself, from the same facts.

struct Card {
  enum class Use {
    free,
    claimed,  ///< By a launcher, with or without a ticket.
    other,    ///< By a program that knows nothing of gputrain; or the card cannot be used at all.
  };
  std::string uuid;
  Use use = Use::free;
  /// The owner of a process on it.
  std::optional<uid_t> user;
};

struct QueueState {
  std::vector<Card> cards;
  /// Those that wait, and those that hold cards.
  std::vector<Ticket> tickets;
};

/// Tickets are named by their ids, and cards by their places in `QueueState::cards`.
struct Turns {
  /// Who may take which cards now.
  std::map<std::string, std::vector<int>> starts;
  /// The preemptible runs that must give their cards back, and the user who gets them.
  std::map<std::string, uid_t> give_back;
  /// For each card, whether a waiter has the right to it.
  std::vector<bool> kept;
  /// The waiters whose users have all the GPUs that the site allows.
  std::vector<std::string> at_limit;
};

/// A request for several GPUs goes first once it has been overtaken this often.
inline constexpr int kMaxOvertakes = 3;

Turns decide_turns(const QueueState& state);

/// The waiter's count of overtakes, now that `starter` has started.
int overtakes_after(const Ticket& waiter, const Ticket& starter);

/// For each card, the ticket that holds it, or null.
std::vector<const Ticket*> holders_of(const QueueState& state);
/// The user's cards, without those of preemptible runs.
int cards_within_limit(const QueueState& state, uid_t user);

/// The waiters, in the order in which they would start if no run ended.
std::vector<const Ticket*> line_up(const QueueState& state);
/// When waiters will start if runs end as they expect and nobody else comes. Leaves out those for which it is unknown.
std::map<std::string, double> expected_starts(QueueState state, double now);

/// Finds the waiters that have their turn and do not take it, so that they block nobody.
class NoShows {
 public:
  /// Longer than a suspended launcher's ticket stays fresh.
  static constexpr double kGraceSeconds = 6;

  /// `now` is in seconds, from any start. The ticket `own` is never passed over.
  void observe(const QueueState& state, const Turns& turns, const std::string& own, double now);
  void remove_from(QueueState& state, const std::string& own) const;

 private:
  struct Miss {
    std::string id;
    uid_t user;
    double time;
  };
  /// By card, and not by ticket, since a waiter could change its ticket every second.
  std::map<int, double> offered_since_;
  std::vector<Miss> misses_;
};

}  // namespace gputrain::cluster
