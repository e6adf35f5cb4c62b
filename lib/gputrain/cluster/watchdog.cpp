#include "gputrain/cluster/watchdog.h"

#include <algorithm>

#include "gputrain/core/text.h"

namespace gputrain::cluster {

void Watchdog::joined(int rank, const std::string& host, Seconds now) {
  ranks_[rank].host = host;
  for (auto& [number, other] : ranks_) other.heard = now;
  progressed_ = window_start_ = now;
}

void Watchdog::hear(int rank, const Heartbeat& beat, Seconds now) {
  // Heartbeats alone take a thousandth of this.
  constexpr double kWorkingShare = 0.05;
  Rank& state = ranks_[rank];
  const bool works =
      beat.may_take_long && !beat.waiting &&
      beat.cpu_seconds - state.beat.cpu_seconds > kWorkingShare * std::max((now - state.heard).count(), 0.1);
  if (beat.progress != state.beat.progress || works || beat.traced) progressed_ = now;
  state.beat = beat;
  state.heard = now;
}

void Watchdog::excuse(int rank, Seconds now) { ranks_[rank].heard = progressed_ = now; }

std::string Watchdog::describe(int rank, bool silent) const {
  const Rank& state = ranks_.at(rank);
  return fmt::format("rank {} on {}, {}at step {} in {}", rank, state.host, silent ? "last heard " : "",
                     state.beat.step, state.beat.phase);
}

void Watchdog::forget(int rank, Seconds now) {
  // The others may have waited for it, and not yet have said that they move again.
  if (ranks_.erase(rank) > 0) progressed_ = now;
}

std::optional<Hang> Watchdog::find_hang(Seconds now) const {
  std::int64_t collectives = 0;
  for (const auto& [rank, state] : ranks_) collectives = std::max(collectives, state.beat.collectives);
  std::vector<int> holding_up;
  bool held_up = false;
  bool any_quiet = false;
  for (const auto& [rank, state] : ranks_) {
    if (state.left && state.beat.collectives < collectives) return Hang{Hang::Kind::left_early, {rank}};
    if (state.left) continue;
    if (state.beat.traced) return std::nullopt;
    if (now - state.heard > timeout_) return Hang{Hang::Kind::frozen, {rank}};
    any_quiet |= is_quiet(rank, now);
    held_up |= state.beat.waiting || !state.beat.may_take_long || state.beat.must_work;
    if (!state.beat.waiting || state.beat.collectives < collectives) holding_up.push_back(rank);
  }
  if (!held_up || any_quiet || now - progressed_ <= timeout_) return std::nullopt;
  if (holding_up.empty()) return Hang{Hang::Kind::all_waiting, {ranks_.begin()->first}};
  // On GPUs, healthy ranks run a little ahead before they block.
  std::ranges::stable_sort(holding_up, {}, [&](int rank) { return last_beat(rank).collectives; });
  return Hang{Hang::Kind::stuck, holding_up};
}

std::optional<Error> Watchdog::verdict(Seconds now) const {
  const auto hang = find_hang(now);
  if (!hang) return std::nullopt;
  const std::string remedy =
      "the same command goes on from the last checkpoint; if this was no hang, raise --timeout or GPUTRAIN_TIMEOUT";
  const std::string limit = core::format_duration(timeout_);
  const std::string who = describe(hang->ranks[0], hang->kind == Hang::Kind::frozen);
  if (hang->kind == Hang::Kind::left_early) {
    return Error(who + ", has finished while other ranks wait for it",
                 "every rank must make the same calls on the group", Error::Kind::permanent);
  }
  if (hang->kind == Hang::Kind::frozen) return Error(fmt::format("{}, has been frozen for {}", who, limit), remedy);
  if (hang->kind == Hang::Kind::all_waiting) {
    return Error(
        fmt::format("all ranks have waited for one another for {} ({}); the network or a GPU has stopped", limit, who),
        remedy);
  }
  const std::vector<int> others(hang->ranks.begin() + 1, hang->ranks.end());
  return Error(fmt::format("{}, has made no progress for {}{}", who, limit,
                           others.empty() ? "" : ", and neither has " + core::name_ranks(others)),
               remedy);
}

std::string Watchdog::slow_rank(Seconds now) {
  const Seconds window = now - window_start_;
  if (window < std::min(Seconds(30), timeout_) || ranks_.size() < 2) return "";
  window_start_ = now;
  std::vector<std::pair<double, int>> busy;
  busy.reserve(ranks_.size());
  for (auto& [rank, state] : ranks_)
    busy.emplace_back(state.beat.busy_seconds - std::exchange(state.busy_mark, state.beat.busy_seconds), rank);
  std::ranges::sort(busy);
  const double typical = busy[(busy.size() - 1) / 2].first;
  const auto [slowest, rank] = busy.back();
  auto& named = ranks_[rank].named_slow;
  if (typical <= 0 || slowest < 1.5 * typical || slowest - typical < 0.25 * window.count() ||
      (named && now - *named < Seconds(3600)))
    return "";
  named = now;
  return fmt::format("rank {} on {} is slow: its part of a step takes {:.1f} times as long as the others'", rank,
                     ranks_[rank].host, slowest / typical);
}

}  // namespace gputrain::cluster
