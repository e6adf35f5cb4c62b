#pragma once

#include <map>

#include "gputrain/cluster/ticket.h"
#include "gputrain/core/files.h"

namespace gputrain::cluster {

// Each ticket is a file in /dev/shm, which says whose it is. It counts only while its launcher has a write lock on it,
// and the kernel drops that when the launcher dies. The lock begins at the byte whose number is the second of the
// launcher's last sign of life. Moving it on only unlocks bytes, so no reader can get in the way.

/// After this many seconds without a sign of life, a launcher is taken to be suspended.
inline constexpr int kMaxTicketSilence = 5;

/// This launcher's ticket.
class TicketFile {
 public:
  /// Also removes the tickets that this user's killed launchers have left.
  TicketFile();
  TicketFile(const TicketFile&) = delete;
  TicketFile& operator=(const TicketFile&) = delete;
  ~TicketFile();

  const std::string& id() const { return id_; }
  /// Shows the ticket to the others, and that we are awake. Warns once if it cannot.
  void post(const Ticket& ticket);

 private:
  bool create();

  std::string id_;
  core::Descriptor file_;
  std::string text_;
  bool has_warned_ = false;
};

class TicketReader {
 public:
  /// The sound tickets of all living launchers.
  std::vector<Ticket> read();

 private:
  struct Parsed {
    std::string text;
    std::optional<Ticket> ticket;
  };
  std::map<std::string, Parsed> parsed_;
};

}  // namespace gputrain::cluster
