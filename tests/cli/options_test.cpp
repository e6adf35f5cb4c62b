#include "gputrain/cli/options.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "gputrain/cli/text_file.h"
#include "gputrain/core/error.h"

namespace gputrain::cli {

using Catch::Matchers::ContainsSubstring;

using Words = std::vector<std::string>;

const cli::Usage kUsage = {
    .command = "tool",
    .options = {{"lr", "X", "", "0.5"}, {"nodes,N", "N"}, {"quick"}, {"bind", "PATH", "", "", true}},
    .rest = cli::Usage::Rest::program,
    .aliases = {{"n_nodes", "nodes"}}};

TEST_CASE("options end where the program begins") {
  const cli::Arguments arguments(
      kUsage, {"-N2", "--quick", "--bind", "a", "--bind=b", "--lr", "-1", "python", "--lr", "3", "--", "x"});
  CHECK(arguments.integer("nodes", 1, 9) == 2);
  CHECK(arguments.flag("quick"));
  CHECK(arguments.all("bind") == std::vector<std::string>{"a", "b"});
  CHECK(arguments.text("lr") == "-1");
  CHECK(arguments.rest() == std::vector<std::string>{"python", "--lr", "3", "--", "x"});
  CHECK(cli::Arguments(kUsage, {"--n_nodes=3"}).text("nodes") == "3");
  CHECK_THROWS_WITH(cli::Arguments(kUsage, {"--lr", "--quick"}), ContainsSubstring("--lr needs a value"));
  CHECK_THROWS_WITH(cli::Arguments(kUsage, {"--qui"}), ContainsSubstring("unknown option"));
}

TEST_CASE("a config file's faults name their line") {
  cli::Arguments arguments(kUsage, {});
  arguments.fill(cli::parse_config("# x\r\nLR = fast\r\n", "f"));
  CHECK_THROWS_WITH(arguments.number("lr", 0, 1), ContainsSubstring("f, line 2"));
  for (const char* text : {"\nlr 3", "lr=1\nlr=2", "\nlr = \"3", "\nlr = \u201c3\u201d"})
    CHECK_THROWS_WITH(cli::parse_config(text, "f"), ContainsSubstring("f, line 2"));
}

TEST_CASE("a switch may be given true or false, unless other words follow the options") {
  const Usage usage = {.command = "tool", .options = {{"lr", "X"}, {"quick"}}};
  CHECK(Arguments(usage, {"--quick", "true", "--lr", "1"}).flag("quick"));
  CHECK(Arguments(usage, {"--quick", "--lr", "1"}).flag("quick"));
  CHECK_FALSE(Arguments(usage, {"--quick", "--lr", "1", "--quick", "False"}).flag("quick"));
  CHECK_FALSE(Arguments(usage, {"--quick=no"}).flag("quick"));
  CHECK_THROWS_WITH(Arguments(usage, {"--quick=maybe"}), ContainsSubstring("--quick is 'maybe'"));
  CHECK_THROWS_WITH(Arguments(usage, {"--lr", "--quick", "true"}), ContainsSubstring("--lr needs a value"));
  CHECK(Arguments(kUsage, {"--quick", "true"}).rest() == Words{"true"});
}

TEST_CASE("a no-break space in a config file is a space, except inside a value") {
  const auto entries = parse_config("\u00a0\n\u00a0lr\u00a0=\u00a0 3\u00a0# why\nbind =\u00a0'a\u00a0b'\u00a0", "f");
  REQUIRE(entries.size() == 2);
  CHECK(Words{entries[0].key, entries[0].value, entries[1].value} == Words{"lr", "3", "a\u00a0b"});
}

TEST_CASE("an unknown option takes a value only where two dashes show that it is not the program") {
  Usage usage = kUsage;
  usage.passes_unknown = true;
  const Arguments with(usage, {"--mail", "END", "-Mfar", "-x", "n1", "--hold", "-N", "2", "--", "python", "--lr"});
  CHECK(with.unknown() == Words{"--mail=END", "-Mfar", "-xn1", "--hold"});
  CHECK((with.text("nodes") == "2" && with.rest() == Words{"python", "--lr"}));
  CHECK(Arguments(usage, {"--hold", "python", "x"}).rest() == Words{"python", "x"});
  CHECK(Arguments(usage, {"--hold", "--", "a", "--", "b"}).rest() == Words{"a", "--", "b"});
}

TEST_CASE("a value may look like the name of an option, but may not be missing or empty") {
  CHECK(Arguments(kUsage, {"--bind", "quick", "true"}).text("bind") == "quick");
  CHECK(Arguments(kUsage, {"--bind=--x"}).text("bind") == "--x");
  for (const Words& line : {Words{"--lr"}, Words{"--lr", "--", "x"}, Words{"-N"}, Words{"--n_nodes"}})
    CHECK_THROWS_WITH(Arguments(kUsage, line), ContainsSubstring("needs a value"));
  for (const Words& line : {Words{"--lr="}, Words{"--lr", ""}, Words{"--lr=", "3"}})
    CHECK_THROWS_WITH(Arguments(kUsage, line), ContainsSubstring("--lr has an empty value"));
}

TEST_CASE("text has the same lines whichever editor saved it") {
  for (const char* text : {"a\n\nb\n", "a\r\n\r\nb", "a\r\rb\r", "\uFEFFa\r\n\nb\n"})
    CHECK(text_lines(text, "f") == Words{"a", "", "b"});
  CHECK_THROWS_WITH(text_lines(std::string_view("\xff\xfe"
                                                "a\0",
                                                4),
                               "f"),
                    ContainsSubstring("f is not UTF-8"));
}

}  // namespace gputrain::cli
