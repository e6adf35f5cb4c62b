#pragma once

#include <set>

#include "gputrain/cluster/gpu_choice.h"
#include "gputrain/cluster/queue_policy.h"
#include "gputrain/cluster/ticket_files.h"
#include "gputrain/core/clock.h"

namespace gputrain::cluster {

/// The state of the queue for `gpus`, whose order its cards have. Leaves out the tickets that name none of them.
QueueState survey(const std::vector<Gpu>& gpus, const std::set<std::string>& claimed, std::vector<Ticket> tickets);

/// The account's name, or its number if it has none.
std::string user_name(uid_t user);

/// One run's place in this machine's queue, and afterwards its record as a holder. The queue only says who may try for
/// which cards. Claims alone keep two runs apart, so nothing that goes wrong here can make them share one.
class QueuePlace {
 public:
  /// `terms` has what the request does not say: whether it is preemptible, its limit, and its deadline as `ends`.
  /// Throws if the request can never be met.
  QueuePlace(GpuRequest request, Ticket terms, const Environment& environment);

  /// Claims the GPUs if it is this run's turn, and otherwise throws GpusBusy.
  GpuChoice take();
  /// The same for a run that does not wait, except for the moment in which others take their turns.
  GpuChoice take_now();
  /// How long to sleep before the next `take`.
  Seconds pause() const;
  /// From 1, as of the last `take`.
  int place() const { return place_; }

  /// Changes show at the next `take` or `post`.
  Ticket& ticket() { return ticket_; }
  /// A holder calls this at least every two seconds.
  void post();
  /// The user to whom this preemptible run must give its cards, if there is one.
  std::optional<uid_t> wanted_by();
  /// Goes to the end of the queue, for as many GPUs as it had. Release the claims first.
  void queue_again();

 private:
  void join();
  QueueState look();
  void count_overtakes(const QueueState& state);
  GpusBusy over_limit(const QueueState& state) const;

  GpuRequest request_;
  const Environment& environment_;
  Ticket ticket_;
  double deadline_;
  /// None if the request needs no card that the queue knows.
  std::optional<TicketFile> file_;
  TicketReader reader_;
  NoShows no_shows_;
  core::Stopwatch age_;

  std::vector<Gpu> gpus_;
  std::set<std::string> claimed_;
  core::Stopwatch since_driver_;
  /// The holders at the last look, each with its start.
  std::set<std::pair<std::string, double>> holders_;
  int place_ = 0;
  bool others_are_starting_ = false;
  bool was_wanted_ = false;
};

}  // namespace gputrain::cluster
