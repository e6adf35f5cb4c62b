#include "gputrain/launch/controller/layout.h"

#include <catch2/catch_test_macros.hpp>
#include <fmt/format.h>

#include "gputrain/core/random.h"
#include "gputrain/core/text.h"

namespace gputrain::launch {

TEST_CASE("srun is asked for no more ranks on a node than it has GPUs") {
  core::Random dice(7);
  for (int round = 0; round < 300; ++round) {
    slurm::Job job;
    cluster::Placement place{.context = cluster::Context::batch};
    int gpus = 0;
    for (std::int64_t node = dice.below(4); node >= 0; --node) {
      gpus += job.gpus.emplace_back(1 + dice.below(4));
      place.hosts.push_back(fmt::format("127.0.0.{}", place.hosts.size() + 1));
    }
    RunRequest request{.program = {"true"}};
    if (dice.below(2) == 0) request.ranks = 1 + dice.below(gpus + 2);
    const auto lay_out = [&] { return slurm_layout(request, place, job, "none", false, {}); };
    if (request.ranks > gpus) {
      REQUIRE_THROWS_AS(lay_out(), InputError);
      continue;
    }
    const Layout layout = lay_out();
    const Command& srun = layout.children.at(0).command;
    REQUIRE(option_in(srun, "--ntasks") == std::to_string(request.ranks.value_or(gpus)));
    const auto hosts = core::split(option_in(srun, "--nodelist").value_or(""), ',');
    for (std::size_t node = 0; node < place.hosts.size(); ++node) {
      const auto each = option_in(srun, "--ntasks-per-node");
      REQUIRE((each ? std::stoi(*each) : std::ranges::count(hosts, place.hosts[node])) <= job.gpus[node]);
    }
    REQUIRE((option_in(srun, "--ntasks-per-node") || std::ssize(hosts) == layout.ranks));
  }
}

}  // namespace gputrain::launch
