#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <set>
#include <span>

#include "gputrain/core/random.h"
#include "gputrain/core/text.h"
#include "gputrain/launch/sweep/halving.h"
#include "gputrain/launch/sweep/run_command.h"
#include "gputrain/launch/sweep/search.h"

namespace gputrain::sweep {

using Catch::Matchers::ContainsSubstring;

namespace {

Command values_of(const std::string& text, Quotes quotes = Quotes::removed) { return parse_axis(text, quotes).values; }

std::vector<Settings> listed(const std::string& text) { return parse_list(text, "list", Quotes::removed); }

std::vector<Settings> drawn(const Command& texts, RandomSearch search) {
  std::vector<Axis> axes;
  for (const std::string& text : texts) axes.push_back(parse_axis(text, Quotes::removed));
  return expand({}, axes, search);
}

std::string filled(const std::string& program, const Settings& settings, const ProgramInterface& interface = {}) {
  return core::join(with_settings(core::words_of(program), settings, interface), " ");
}

}  // namespace

TEST_CASE("commas in brackets and quotes do not divide a sweep's values") {
  CHECK(values_of("layers=[8,8],[16,16]") == Command{"[8,8]", "[16,16]"});
  CHECK(values_of("x={a:[1,2],b:']'}, (0.9, 0.99)") == Command{"{a:[1,2],b:']'}", "(0.9, 0.99)"});
  CHECK(values_of("tag=it's,try#1,a=b,:)") == Command{"it's", "try#1", "a=b", ":)"});
  CHECK(values_of(R"(tag="a,b",'c')") == Command{"a,b", "c"});
  CHECK(values_of(R"(tag="a,b",'c')", Quotes::kept) == Command{R"("a,b")", "'c'"});
  CHECK(values_of(R"(tag="1","2")") == Command{R"("1")", R"("2")"});
  for (const char* text : {"lr", "=1", "lr=", "lr=1,", "lr=1,,2", "a=[1,2", "a='1,2", "a=\u201cx\u201d", "a b=1"})
    CHECK_THROWS(values_of(text));
}

TEST_CASE("a sweep's list reads the same however it was typed") {
  const std::vector<Settings> right = {{{"lr", "0.1"}, {"opt", "sgd"}}, {{"lr", "2"}}};
  for (const char* list : {"lr=0.1 opt=sgd\nlr=2\n", "\uFEFFlr=0.1\topt=sgd\r\n\r\nlr=2", "lr=0.1 opt=sgd\rlr=2\r",
                           "lr=0.1, opt=\"sgd\",\nlr='2'", "# it's [first\nlr = 0.1; --opt =sgd # why\n lr=2",
                           "lr=0.1\u00a0opt=sgd\nlr=2"})
    CHECK(listed(list) == right);
  CHECK(listed("a=try#1 b=[8, 8] c='x # y, ' d=30,60 e=#fff f=\"\" g=k=1,l=2")[0] == Settings{{"a", "try#1"},
                                                                                              {"b", "[8, 8]"},
                                                                                              {"c", "x # y, "},
                                                                                              {"d", "30,60"},
                                                                                              {"e", "#fff"},
                                                                                              {"f", ""},
                                                                                              {"g", "k=1,l=2"}});
  for (const char* line : {"lr=1,seed=2", "lr= seed=2", "lr= # none", "tag=a b", "tag='a", "tag='a'b", "a=[1 b=2",
                           "lr=1 lr=2", "tag=\u201ca\u201d", "\"tag=a b\""})
    CHECK_THROWS_WITH(listed(std::string("a=1\n") + line), ContainsSubstring("list, line 2"));
  CHECK_THROWS_WITH(listed("# nothing\n"), ContainsSubstring("no runs"));
}

TEST_CASE("a value goes to its place once, and a variable is no place") {
  CHECK(filled("p --name run_${seed} {seed}{lr}", {{"seed", "1"}, {"lr", "{x}"}}) == "p --name run_${seed} 1{x}");
  CHECK(filled("p run_${seed}", {{"seed", "1"}}) == "p run_${seed} --seed 1");
  CHECK(filled("p --lr 5 --seed=0", {{"lr", "1"}, {"seed", "2"}}) == "p --lr 1 --seed=2");
  CHECK_THROWS(filled("p", {{"name", "run_{seed}"}, {"seed", "1"}}));
  CHECK_THROWS(check_places({"p", "{seed}"}, {{{"seed", "1"}}, {{"lr", "1"}}}, {}));
  CHECK(with_settings({"sh", "-c", "p '{a}' \"{b}\""}, {{"a", "$x;"}, {"b", "it's"}}, {})[2] == "p '$x;' \"it's\"");
  for (const char* value : {"a;b", "$HOME", "it's", "#1", "*"})
    CHECK_THROWS_WITH(with_settings({"sh", "-c", "p {a}"}, {{"a", value}}, {}), ContainsSubstring("shell"));
}

TEST_CASE("a setting replaces all the values of an option that takes a list") {
  const ProgramInterface script{.code = R"py(add("--layers", nargs="+"); add("--n"); add("data"))py"};
  CHECK(filled("p --layers 8 -1 8 --n 1", {{"layers", "4"}}, script) == "p --layers 4 --n 1");
  CHECK(filled("p --n 1 folder", {{"n", "4"}}, script) == "p --n 4 folder");
}

TEST_CASE("a switch is swept as its program takes it") {
  CHECK(filled("p {--amp} x", {{"amp", "true"}}) == "p --amp x");
  CHECK(filled("p {--amp} x", {{"amp", "no"}}) == "p x");
  CHECK(filled("p --amp --lr 1", {{"amp", "false"}}) == "p --lr 1");
  CHECK(filled("p --amp --lr 1", {{"amp", "false"}}, {.switches_take_values = true}) == "p --lr 1 --amp false");
  const ProgramInterface script{.code = R"py(add("--a", help="(x)", action = "store_true"); add("--n", type=int)
      add('--b', action=argparse.BooleanOptionalAction); add("--c", type=bool))py"};
  CHECK(filled("p", {{"a", "true"}, {"b", "true"}, {"n", "1"}}, script) == "p --a --b --n 1");
  CHECK(filled("p", {{"a", "false"}, {"b", "false"}, {"n", "0"}}, script) == "p --no-b --n 0");
  CHECK_THROWS_WITH(filled("p", {{"c", "False"}}, script), ContainsSubstring("type=bool"));
}

TEST_CASE("a random search is stable, and follows its ranges") {
  const Command axes = {"lr=log:1e-5..1e-1", "drop=uniform:0..0.5", "n=int:2..4", "opt=sgd,adam"};
  const auto many = drawn(axes, {4000, 0});
  // Stored sweeps find their runs by these values.
  CHECK(describe(many[0]) == "lr=0.0001036 drop=0.3133 n=4 opt=adam");
  CHECK(std::ranges::equal(drawn(axes, {5, 0}), std::span(many).first(5)));
  CHECK(drawn({axes[1], axes[0]}, {1, 0})[0][1] == many[0][0]);
  CHECK(drawn(axes, {1, 1})[0] != many[0]);
  std::map<std::string, int> counts;
  for (const Settings& run : many) {
    const double lr = std::stod(run[0].second);
    const double drop = std::stod(run[1].second);
    REQUIRE((lr >= 1e-5 && lr <= 0.1 && drop >= 0 && drop <= 0.5));
    counts["low lr"] += lr < 1e-3 ? 1 : 0;
    counts["low drop"] += drop < 0.25 ? 1 : 0;
    ++counts[run[2].second];
    ++counts[run[3].second];
  }
  for (const char* half : {"low lr", "low drop", "sgd"}) CHECK(std::abs(counts[half] - 2000) < 150);
  for (const char* third : {"2", "3", "4"}) CHECK(std::abs(counts[third] - 1333) < 150);
  CHECK(drawn({"beta=uniform:0.99990..0.99999"}, {100, 0}).size() == 100);
  CHECK_THROWS_WITH(drawn({"a=1,2", "b=int:1..2"}, {5, 0}), ContainsSubstring("only 4 different runs"));
  for (const char* range : {"0..1", "log:0..1", "uniform:2..1", "int:1..2.5", "lg:1..2", "log:1-2"})
    CHECK_THROWS_WITH(drawn({std::string("a=") + range}, {1, 0}), ContainsSubstring("the range of a"));
  CHECK_THROWS_WITH(expand({}, {{"a", {"log:1..2"}}}, {}), ContainsSubstring("random search"));
}

TEST_CASE("halving keeps the same runs however far each goes before it pauses") {
  constexpr std::size_t kLength = 20;
  core::Random dice(3);
  for (int round = 0; round < 200; ++round) {
    const Halving halving{1 + dice.below(3), 2 + dice.below(2)};
    std::vector<std::vector<double>> curves(1 + dice.below(12), std::vector<double>(kLength));
    for (auto& curve : curves) std::ranges::generate(curve, [&] { return dice.below(50); });
    const auto survivors = [&](std::int64_t overshoot) {
      std::vector<Contender> runs(curves.size());
      Round next;
      while (!(next = next_round(runs, halving)).runs.empty()) {
        // One run at a time, as if the sweep were killed after each.
        const std::size_t i = next.runs[dice.below(std::ssize(next.runs))];
        const auto count = std::min<std::size_t>(next.rung == 0 ? kLength : next.rung + dice.below(overshoot), kLength);
        runs[i].scores.assign(curves[i].begin(), curves[i].begin() + static_cast<std::ptrdiff_t>(count));
        if (count == kLength) runs[i].state = Contender::State::finished;
      }
      std::set<std::size_t> finished;
      for (std::size_t i = 0; i < runs.size(); ++i) {
        REQUIRE((runs[i].state == Contender::State::finished || next.dropped.contains(i)));
        if (!next.dropped.contains(i)) finished.insert(i);
      }
      return finished;
    };
    const auto exact = survivors(1);
    REQUIRE(!exact.empty());
    // Runs that have all finished are not compared any more.
    REQUIRE(std::ranges::includes(survivors(5), exact));
  }
}

TEST_CASE("halving judges by the best of the first values, and replaces a run that fails") {
  std::vector<Contender> runs = {{{1, 1, 9}}, {{5, 0}}, {{2, 3}}, {{3, 2}}};
  Round round = next_round(runs, {2, 2});
  CHECK(round.runs == std::vector<std::size_t>{1, 2});
  CHECK(round.rung == 4);
  CHECK(round.dropped == std::map<std::size_t, std::int64_t>{{0, 2}, {3, 2}});
  runs[1].state = Contender::State::out;
  CHECK(next_round(runs, {2, 2}).runs == std::vector<std::size_t>{2, 3});
}

}  // namespace gputrain::sweep
