#include <catch2/catch_test_macros.hpp>

#include "gputrain/cli/options.h"
#include "gputrain/cluster/host_list.h"
#include "gputrain/cluster/visible_gpus.h"
#include "gputrain/core/error.h"
#include "gputrain/core/random.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/json.h"
#include "gputrain/formats/safetensors.h"
#include "gputrain/launch/reports.h"
#include "gputrain/launch/sweep/search.h"
#include "gputrain/slurm/job.h"

namespace {

using namespace gputrain;  // NOLINT(google-build-using-namespace)

const cli::Usage kUsage = {
    .command = "tool",
    .options = {{"lr", "X", "", "0.5"}, {"nodes,N", "N"}, {"quick"}, {"bind", "PATH", "", "", true}},
    .rest = cli::Usage::Rest::program,
    .aliases = {{"n_nodes", "nodes"}}};

std::string mutated(std::string text, core::Random& dice) {
  const std::vector<std::string> pieces = {
      "[", "]", "-", ",", "(x", ":", "=", "\"", "\n", "{", "99999999999999999999", "-1", std::string(1, '\0'), "\xff"};
  for (std::int64_t edits = dice.below(4); edits >= 0; --edits) {
    const auto at = static_cast<std::size_t>(dice.below(std::ssize(text) + 1));
    const std::string piece = dice.below(2) == 0 ? pieces[dice.below(std::ssize(pieces))]
                                                 : text.substr(dice.below(std::ssize(text) + 1), dice.below(12));
    text.replace(at, dice.below(3), piece);
  }
  return text;
}

}  // namespace

// GPUTRAIN_FUZZ_ROUNDS makes it a longer search, for a build with sanitizers.
TEST_CASE("any input gives a parser's result or an InputError") {
  std::string tensors;
  formats::write_safetensors({{{"a", "F32", {2, 1}, "12345678"}, {"b", "U8", {0}, ""}}, {{"k", "v"}}},
                             [&](std::string_view piece) { tensors += piece; });
  CHECK(formats::parse_safetensors(tensors, "f").tensors.at(0).bytes == "12345678");
  const std::vector<std::pair<std::string, std::function<void(const std::string&)>>> parsers = {
      {tensors, [](const std::string& text) { formats::parse_safetensors(text, "f"); }},
      {"r[1-2]n[08-10,3],login", [](const std::string& text) { cluster::expand_host_list(text, "v"); }},
      {"2(x3),1", [](const std::string& text) { cluster::expand_counts(text, "v"); }},
      {"1d12h30m", [](const std::string& text) { core::parse_duration(text, "v"); }},
      {"2027-01-31T18:00:05+01:00", [](const std::string& text) { core::parse_deadline(text, "v", 0); }},
      {"2-03:10:00", [](const std::string& text) { slurm::parse_time_limit(text, "v"); }},
      {"a = 'b' # c\r\nd=e", [](const std::string& text) { cli::parse_config(text, "f"); }},
      {"-N2 --lr=3 --quick --bind x -- y",
       [](const std::string& text) { cli::Arguments(kUsage, core::split(text, ' ')); }},
      {"\x1eo12 text", [](const std::string& text) { launch::Frame::decode(text); }},
      {"lr=log:1..2,[3,'4']",
       [](const std::string& text) {
         sweep::expand({}, {sweep::parse_axis(text, sweep::Quotes::removed)}, sweep::RandomSearch{2});
       }},
      {"a=[1, 2], b='c d' # e", [](const std::string& text) { sweep::parse_list(text, "f", sweep::Quotes::removed); }},
      {"JobId=1 JobName=x\n EndTime=5\n Nodes=n[1-2] Mem=9 GRES=gpu:a:2(IDX:0,1)",
       [](const std::string& text) { slurm::parse_job(text); }}};
  const auto rounds = Environment::current().integer("GPUTRAIN_FUZZ_ROUNDS", 1, INT32_MAX).value_or(500);
  core::Random dice(1);
  for (const auto& [sample, parse] : parsers) {
    std::string input = sample;
    CHECK_NOTHROW(parse(sample));
    for (std::int64_t round = 0; round < rounds; ++round) {
      input = mutated(round % 4 == 0 ? sample : input, dice);
      try {
        parse(input);
      } catch (const InputError&) {
        continue;
      } catch (const std::exception& error) {
        FAIL(input << ": " << error.what());
      }
    }
  }
}
