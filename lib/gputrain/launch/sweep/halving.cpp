#include "gputrain/launch/sweep/halving.h"

#include <algorithm>
#include <cmath>

namespace gputrain::sweep {

Round next_round(const std::vector<Contender>& contenders, const Halving& halving) {
  std::vector<std::size_t> alive;
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    if (contenders[i].state != Contender::State::out) alive.push_back(i);
  }
  Round round;
  std::int64_t places = std::ssize(contenders);
  for (std::int64_t rung = halving.first_rung;; rung *= halving.factor) {
    round.rung = alive.size() > 1 ? rung : 0;
    for (const std::size_t i : alive) {
      const bool has_arrived = round.rung > 0 && std::ssize(contenders[i].scores) >= rung;
      if (contenders[i].state == Contender::State::can_go_on && !has_arrived) round.runs.push_back(i);
    }
    const auto has_finished = [&](std::size_t i) { return contenders[i].state == Contender::State::finished; };
    if (!round.runs.empty() || std::ranges::all_of(alive, has_finished)) return round;

    std::vector<std::pair<double, std::size_t>> ranking;
    for (const std::size_t i : alive) {
      const auto& scores = contenders[i].scores;
      const auto end = scores.begin() + std::min(rung, std::ssize(scores));
      ranking.emplace_back(scores.empty() ? HUGE_VAL : -*std::max_element(scores.begin(), end), i);
    }
    std::ranges::sort(ranking);
    places = (places + halving.factor - 1) / halving.factor;
    for (std::int64_t place = places; place < std::ssize(ranking); ++place) round.dropped[ranking[place].second] = rung;
    std::erase_if(alive, [&](std::size_t i) { return round.dropped.contains(i); });
  }
}

}  // namespace gputrain::sweep
