#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "gputrain/cluster/rendezvous.h"
#include "gputrain/comm/control_server.h"

namespace gputrain::comm {

/// The failure that ends the job. Every rank gets the same one, and one of them has printed it.
class JobFailure : public Error {
 public:
  JobFailure(const Error& error, bool spoken_here) : Error(error), spoken_here_(spoken_here) {}
  bool spoken_here() const { return spoken_here_; }

 private:
  bool spoken_here_;
};

/// A rank's end of the host-side control channel, which is the same under every back end.
class Channel {
 public:
  /// Returns once all ranks have joined.
  Channel(const cluster::Placement& place, const cluster::Rendezvous& point, Seconds timeout);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  /// Gathers a value from every rank. Rank 0 decides from them, and all get its answer.
  Json gather_and_decide(const Json& mine, const std::function<Json(const std::vector<Json>&)>& decide);
  /// Rank 0 computes the value, and all get it.
  Json from_rank_zero(const std::function<Json()>& compute);

  enum Request : unsigned { kStop = 1, kSave = 2 };
  struct VoteResult {
    unsigned requests = 0;
    std::string why;
  };
  /// Any thread may ask for a stop or a save. It takes effect on all ranks at the same later `vote`.
  void request(unsigned requests, const std::string& why = "");
  /// All ranks call it at the same points. Every few calls it sends this rank's requests to rank 0, and reads the
  /// result of the round before, so it rarely waits for the network.
  VoteResult vote();

  /// What the watchdog is told. `phase` must be a literal.
  void enter(const char* phase, bool may_take_long);
  /// A step of a program's own loop, which may take long, but only while it uses the processor.
  void enter_own_step();
  void set_step(std::int64_t step) { step_ = step; }
  void note_progress() { ++progress_; }
  void note_collective() { ++collectives_, ++progress_; }
  void add_busy(double seconds) { busy_seconds_ += seconds; }
  void set_gpu_readings(Json note);
  std::map<int, Json> gpu_readings() const { return server_ ? server_->gpu_readings() : std::map<int, Json>{}; }

  /// Marks a wait for other ranks.
  class Waiting {
   public:
    explicit Waiting(Channel& channel) : channel_(channel) { ++channel_.waiting_; }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() { --channel_.waiting_; }

   private:
    Channel& channel_;
  };

  /// `waits` says, on another thread, whether this rank's GPU is still in a collective. An empty function removes it.
  void watch_device(std::function<bool()> waits);
  /// While the GPU is not getting through its work, a busy processor is no sign of life: it spins as it waits.
  void set_device_stalled(bool stalled);

  /// Throws the job's failure, if there is one.
  void check();
  /// Reports this rank's error. Returns the job's failure, which is the first that any rank reported.
  JobFailure fail(const Error& error);
  /// Called once, on another thread, before the failure is printed. An empty function removes it.
  void on_failure(std::function<void(const Error&)> record);

  /// Waits for the other ranks to leave too.
  void leave();

 private:
  core::Descriptor connect_to_server(const cluster::Rendezvous& point) const;
  void serve(const std::stop_token& stop);
  void receive(const Json& message);
  void watch_server(Seconds silence);
  void send(Json message);
  bool is_waiting() const;
  cluster::Heartbeat beat() const;
  Json await(std::deque<Json>& queue);

  int rank_;
  int size_;
  Seconds timeout_;
  std::optional<ControlServer> server_;
  std::optional<Connection> connection_;

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Json> answers_;
  std::deque<Json> inbox_;
  std::deque<Json> vote_results_;
  Json leader_;
  Json gpu_readings_;
  VoteResult requested_;
  std::function<void(const Error&)> on_failure_;
  std::optional<JobFailure> failure_;
  mutable std::mutex device_mutex_;
  std::function<bool()> device_waits_;

  std::atomic<bool> failed_{false};
  std::atomic<bool> failure_noticed_{false};
  std::atomic<bool> leaving_{false};

  std::atomic<const char*> phase_{"start-up"};
  std::atomic<bool> may_take_long_{true};
  std::atomic<bool> must_work_{false};
  std::atomic<bool> device_stalled_{false};
  std::atomic<int> waiting_{0};
  std::atomic<std::int64_t> step_{0};
  std::atomic<std::int64_t> progress_{0};
  std::atomic<std::int64_t> collectives_{0};
  std::atomic<double> busy_seconds_{0};

  int stride_ = 1;
  int ticks_ = 0;
  bool ballot_out_ = false;
  core::Stopwatch since_ballot_;
  std::jthread thread_;
};

}  // namespace gputrain::comm
