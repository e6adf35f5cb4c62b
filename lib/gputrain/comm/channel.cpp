#include "gputrain/comm/channel.h"

#include <ctime>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "gputrain/core/process.h"
#include "gputrain/core/process_table.h"
#include "gputrain/core/stop_signals.h"
#include "gputrain/core/system_error.h"
#include "gputrain/runs/error_report.h"

namespace gputrain::comm {

core::Descriptor Channel::connect_to_server(const cluster::Rendezvous& point) const {
  core::AwakeClock clock;
  Seconds limit = std::max(timeout_, Seconds(15));
  for (Seconds now; (now = clock.now()) < limit;
       std::this_thread::sleep_for(std::clamp(now / 20, Seconds(0.002), Seconds(0.5)))) {
    // The first port is nearly always the one, so the others are left in peace for a while.
    for (std::size_t i = 0; i < (now < Seconds(2) ? 1 : point.ports.size()); ++i) {
      core::Descriptor socket = core::connect_to(point.host, point.ports[i], Seconds(2));
      std::string banner;
      if (socket && core::wait_readable(socket.get(), Seconds(1))) core::read_available(socket.get(), banner);
      if (banner == formats::to_text({{"gputrain", banner_of(point.token)}}) + "\n") return socket;
    }
    if (core::StopSignals::received() != 0) limit = std::min(limit, now + Seconds(10));
  }
  throw Error(fmt::format("rank {} on {} could not reach rank 0 at {} port {} within {}", rank_, core::host_name(),
                          point.host, point.ports[0], core::format_duration(limit)),
              core::resolves(point.host)
                  ? "see rank 0's log, and check that no firewall is in the way"
                  : "that name is not known here: give rank 0's address with --master-addr or MASTER_ADDR");
}

Channel::Channel(const cluster::Placement& place, const cluster::Rendezvous& point, Seconds timeout)
    : rank_(place.rank), size_(place.world_size), timeout_(timeout) {
  if (rank_ == 0) {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) != 0)
      throw core::system_error("open the control channel");
    connection_.emplace(core::Descriptor(ends[0]));
    server_.emplace(size_, point, timeout, core::Descriptor(ends[1]));
  } else {
    connection_.emplace(connect_to_server(point));
  }
  connection_->send({{"token", point.token},
                     {"rank", rank_},
                     {"world_size", size_},
                     {"host", core::host_name()},
                     {"pid", ::getpid()}});
  thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
  Json leader = await(answers_);
  const std::scoped_lock lock(mutex_);
  leader_ = std::move(leader);
}

Channel::~Channel() {
  leaving_ = true;
  thread_.request_stop();
  ::shutdown(connection_->fd(), SHUT_RDWR);  // wakes our thread, and the hub's
}

void Channel::watch_device(std::function<bool()> waits) {
  const std::scoped_lock lock(device_mutex_);
  std::swap(device_waits_, waits);
}

void Channel::set_device_stalled(bool stalled) {
  device_stalled_ = stalled;
  if (!stalled) note_progress();
}

bool Channel::is_waiting() const {
  if (waiting_ > 0) return true;
  const std::scoped_lock lock(device_mutex_);
  try {
    return device_waits_ && device_waits_();
  } catch (const std::exception&) {
    return false;  // the main thread will meet the GPU's error too, and report it
  }
}

cluster::Heartbeat Channel::beat() const {
  timespec cpu{};
  ::clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu);
  const auto facts = core::process_info(::getpid());
  return {step_,
          phase_.load(),
          may_take_long_ && !device_stalled_,
          is_waiting(),
          facts && facts->traced,
          progress_,
          collectives_,
          static_cast<double>(cpu.tv_sec) + static_cast<double>(cpu.tv_nsec) / 1e9,
          busy_seconds_,
          must_work_};
}

void Channel::send(Json message) {
  const std::scoped_lock lock(mutex_);
  if (!gpu_readings_.is_null()) message["note"] = std::exchange(gpu_readings_, nullptr);
  connection_->send(message);
}

void Channel::receive(const Json& message) {
  const std::scoped_lock lock(mutex_);
  if (message.contains("answer")) answers_.push_back(message["answer"]);
  if (message.contains("all_left")) leaving_ = true;
  if (message.contains("sayings")) inbox_.push_back(message["sayings"]);
  if (message.contains("tally")) vote_results_.push_back(message);
  if (message.contains("failure") && !failure_) {
    failure_.emplace(Error(message["failure"], message["remedy"], static_cast<Error::Kind>(message["kind"].get<int>())),
                     message["speaker"] == rank_);
    if (on_failure_) on_failure_(*failure_);
    if (failure_->spoken_here()) runs::report_error(*failure_);
    failed_ = true;
  }
  arrived_.notify_all();
}

void Channel::watch_server(Seconds silence) {
  std::unique_lock lock(mutex_);
  const bool closed = connection_->closed();
  if (leaving_ || failed_ || (!closed && (silence <= timeout_ || rank_ == 0))) return;
  const std::string host = formats::text_field(leader_, "host");
  lock.unlock();
  const Error error(fmt::format("rank 0{}, {}; rank {} was at step {} in {}", host.empty() ? "" : " on " + host,
                                closed ? "has died" : "has been frozen for " + core::format_duration(timeout_), rank_,
                                step_.load(), phase_.load()),
                    "its log may say why; the same command goes on from the last checkpoint");
  receive(failure_message(error, 1));
}

void Channel::serve(const std::stop_token& stop) {
  const Seconds interval = std::clamp(timeout_ / 10, Seconds(0.05), Seconds(1));
  core::AwakeClock clock;
  Seconds heard{};
  Seconds spoke = -interval;
  std::int64_t reported = 0;
  std::optional<Seconds> failed_at;
  while (!stop.stop_requested()) {
    std::unique_lock lock(mutex_);
    pollfd watched{connection_->closed() ? -1 : connection_->fd(), connection_->events(), 0};
    lock.unlock();
    ::poll(&watched, 1, 50);
    lock.lock();
    const std::vector<Json> messages = connection_->exchange();
    const bool leader_is_here = formats::text_field(leader_, "host") == core::host_name();
    const auto leader_pid = static_cast<pid_t>(formats::count_field(leader_, "pid"));
    lock.unlock();
    for (const Json& message : messages) receive(message);
    const Seconds now = clock.now();
    const auto leader = leader_is_here && now - heard > timeout_ / 2 ? core::process_info(leader_pid) : std::nullopt;
    if (!messages.empty() || (leader && leader->traced)) heard = now;
    watch_server(now - heard);
    // A rank that moves on says so soon, since where it last was is all that is known if it dies.
    if (now - spoke >= (progress_ != reported ? std::min(interval, Seconds(0.2)) : interval)) {
      spoke = now;
      reported = progress_;
      send({{"beat", beat()}});
    }
    if (failed_ && !failed_at) failed_at = now;
    // The main thread is stuck, in the GPU driver or in the code that hangs.
    if (failed_at && now - *failed_at > Seconds(3) && !failure_noticed_) ::_exit(failure_->exit_code());
  }
}

void Channel::check() {
  if (!failed_) return;
  failure_noticed_ = true;
  throw JobFailure(*failure_);
}

Json Channel::await(std::deque<Json>& queue) {
  const Waiting waiting(*this);
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, [&] { return !queue.empty() || failed_; });
  if (queue.empty()) check();
  Json first = std::move(queue.front());
  queue.pop_front();
  return first;
}

Json Channel::gather_and_decide(const Json& mine, const std::function<Json(const std::vector<Json>&)>& decide) {
  note_collective();
  if (size_ == 1) return decide({mine});
  send({{"say", mine}});
  if (rank_ == 0) send({{"answer", decide(await(inbox_).get<std::vector<Json>>())}});
  return await(answers_);
}

Json Channel::from_rank_zero(const std::function<Json()>& compute) {
  Json value = rank_ == 0 ? compute() : Json();
  return gather_and_decide(nullptr, [&](const std::vector<Json>&) { return value; });
}

void Channel::request(unsigned requests, const std::string& why) {
  const std::scoped_lock lock(mutex_);
  requested_.requests |= requests;
  if (requested_.why.empty()) requested_.why = why;
}

Channel::VoteResult Channel::vote() {
  constexpr double kSecondsABallot = 0.1;
  constexpr int kMaxStride = 16;
  check();
  const auto take_requests = [this] {
    const std::scoped_lock lock(mutex_);
    return std::exchange(requested_, {});
  };
  if (size_ == 1) return take_requests();
  if (++ticks_ < stride_) return {};
  const double seconds_a_tick = since_ballot_.lap().count() / std::exchange(ticks_, 0);
  VoteResult tally;
  if (std::exchange(ballot_out_, true)) {
    const Json count = await(vote_results_);
    tally = {count["tally"], count["why"]};
    stride_ = count["stride"];
  }
  const VoteResult mine = take_requests();
  send({{"vote", mine.requests},
        {"why", mine.why},
        {"stride", static_cast<int>(std::clamp<double>(kSecondsABallot / seconds_a_tick, 1, kMaxStride))}});
  return tally;
}

void Channel::enter(const char* phase, bool may_take_long) {
  phase_ = phase;
  may_take_long_ = may_take_long;
  must_work_ = false;
  ++progress_;
}

void Channel::enter_own_step() {
  enter("the program's loop", true);
  must_work_ = true;
}

void Channel::set_gpu_readings(Json note) {
  const std::scoped_lock lock(mutex_);
  gpu_readings_ = std::move(note);
}

void Channel::on_failure(std::function<void(const Error&)> record) {
  const std::scoped_lock lock(mutex_);
  on_failure_ = std::move(record);
}

JobFailure Channel::fail(const Error& error) {
  failure_noticed_ = true;
  // Bad input is the same everywhere, so naming a rank would only mislead.
  const bool names_rank =
      size_ > 1 && (error.kind() == Error::Kind::fault || rank_ != 0) && error.kind() != Error::Kind::input;
  const std::string where = names_rank ? fmt::format("rank {} on {}, at step {} in {}: ", rank_, core::host_name(),
                                                     step_.load(), phase_.load())
                                       : "";
  const Json message = failure_message(Error(where + error.what(), error.remedy(), error.kind()), rank_);
  send(message);
  std::unique_lock lock(mutex_);
  const bool answered = arrived_.wait_for(lock, Seconds(10), [&] { return failed_.load(); });
  lock.unlock();
  if (!answered) receive(message);
  return *failure_;
}

void Channel::leave() {
  if (leaving_) return;
  send({{"beat", beat()}, {"bye", true}});
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, [&] { return leaving_ || failed_; });
  if (!leaving_) check();
}

}  // namespace gputrain::comm
