#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <sys/types.h>
#include <vector>

namespace gputrain::cluster {

/// All that a launcher tells the other users of its machine. Times are in seconds since 1970.
struct Ticket {
  static constexpr int kFormatVersion = 1;
  /// Room for the UUIDs of 300 cards.
  static constexpr std::size_t kMaxBytes = 16384;

  std::string name;
  /// When it joined the queue.
  double queued = 0;
  /// By UUID: the cards that it holds if it has started, and otherwise those that it would take.
  std::vector<std::string> cards;
  int count = 1;
  /// It takes every card that it can get, and `count` is the least.
  bool takes_all = false;
  bool preemptible = false;
  /// The most GPUs that its user may hold without --preemptible; 0 for no limit.
  int limit = 0;
  /// How many later runs have started before it.
  int overtaken = 0;

  /// 0 while it waits.
  double started = 0;
  /// When it expects to end; 0 if that is not known.
  double ends = 0;
  /// For a waiter that has run before: how many seconds of work it has left. Otherwise 0.
  double work_left = 0;
  /// It is saving, in order to give its cards back.
  bool leaving = false;
  /// Those of its cards that have done nothing for a long time.
  std::vector<std::string> idle;

  // These are not in the text, so they cannot be forged.
  std::string id;
  uid_t user = 0;
  /// Its launcher has given no sign of life for some seconds.
  bool suspended = false;

  bool waits() const { return started == 0; }
};

/// A long name is cut short.
std::string text_of(Ticket ticket);
/// Nothing unless `text` is a sound ticket of this format. The name comes back short, and safe for a terminal.
std::optional<Ticket> parse_ticket(std::string_view text);

}  // namespace gputrain::cluster
