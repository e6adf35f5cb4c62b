#include "gputrain/datasets/token_file.h"

#include <catch2/catch_test_macros.hpp>

#include "gputrain/core/environment.h"
#include "gputrain/core/error.h"
#include "gputrain/core/process.h"
#include "gputrain/core/random.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/hub.h"
#include "support/scratch.h"

namespace {

using namespace gputrain;  // NOLINT(google-build-using-namespace)

/// ccache may make the name of this file relative to the build folder.
Path stored_sample(const std::string& name) {
  const Path source = core::own_executable().parent_path().parent_path() / __FILE__;
  return std::filesystem::canonical(source.parent_path() / "../fixtures" / name);
}

// With a token for each byte, it holds the text "abcdefgh", an empty text, and the completions "abc" of "12" and "x" of
// "123456". Token 256 ends each.
Path token_sample() { return stored_sample("tokens-1.tokens"); }

/// Tokens that are trained on are in upper case, or "$" for the end.
std::vector<std::string> spelled(const datasets::TokenFile& file) {
  std::vector<std::string> examples(file.size());
  for (std::size_t index = 0; index < file.size(); ++index) {
    for (std::size_t i = 0; i < file[index].tokens.size(); ++i) {
      const int token = file[index].tokens[i] == 256 ? '$' : file[index].tokens[i];
      examples[index] += static_cast<char>(i > 0 && file[index].trained[i] != 0 ? std::toupper(token) : token);
    }
  }
  return examples;
}

}  // namespace

TEST_CASE("a stored token file opens, and its records are fitted to the length") {
  using Examples = std::vector<std::string>;
  const datasets::TokenFile whole(token_sample(), 9);
  CHECK(spelled(whole) == Examples{"aBCDEFGH$", "12ABC$", "123456X$"});
  CHECK(whole.highest_token() == 256);
  CHECK(whole.fingerprint() == "18a01cf474cdb7affadeb21d0576055a");
  CHECK(spelled({token_sample(), 8}) == Examples{"aBCDEFGH", "h$", "12ABC$", "123456X$"});

  const datasets::TokenFile fitted(token_sample(), 5);
  CHECK(spelled(fitted) == Examples{"aBCDE", "eFGH$", "12ABC"});
  CHECK(fitted.fingerprint() == whole.fingerprint());
  CHECK(fitted.describe("data", false) ==
        "data: 3 examples with 15 tokens, of which 11 are trained on\n"
        "  of 4 records, 1 cut to 5 tokens, 1 split into pieces, 2 dropped with nothing to train on\n");
}

TEST_CASE("a changed token file gives valid examples or an InputError") {
  const testing::Scratch scratch;
  const std::string sample = core::read_file(token_sample());
  const auto open = [&](const std::string& bytes) {
    core::replace_file(scratch / "file", bytes, core::Durability::cached);
    return datasets::TokenFile(scratch / "file", 5);
  };
  CHECK_THROWS_AS(open(core::replace_all(sample, R"("version": "1")", R"("version": "2")")), InputError);
  for (std::size_t size = 0; size < sample.size(); size += 7) CHECK_THROWS_AS(open(sample.substr(0, size)), InputError);

  core::Random dice(1);
  int opened = 0;
  for (auto rounds = Environment::current().integer("GPUTRAIN_FUZZ_ROUNDS", 1, INT32_MAX).value_or(500);
       rounds-- > 0;) {
    std::string bytes = sample;
    bytes[dice.below(std::ssize(bytes))] = static_cast<char>(rounds % 2 == 0 ? dice.below(256) : '0' + dice.below(10));
    try {
      const datasets::TokenFile file = open(bytes);
      ++opened;
      for (std::size_t index = 0; index < file.size(); ++index) {
        const auto [tokens, trained] = file[index];
        REQUIRE((tokens.size() >= 2 && tokens.size() <= 5 && trained.size() == tokens.size()));
        REQUIRE((std::ranges::min(tokens) >= 0 && std::ranges::max(tokens) <= file.highest_token()));
      }
    } catch (const InputError&) {
      continue;
    }
  }
  CHECK(opened > 0);
}

TEST_CASE("a stored copy of a repository is found by its name") {
  const Path cache = stored_sample("hub-cache-1");
  const Environment environment({{"GPUTRAIN_CACHE", cache}, {"HF_HOME", cache}});
  CHECK(datasets::resolve_model("hf:lab/tiny", environment) == cache / "hub/models--lab--tiny" / std::string(40, 'a'));
  CHECK_THROWS_AS(datasets::resolve_model("hf:lab/tiny@v2", environment), InputError);
  CHECK(datasets::resolve_model("lab/tiny", environment) == "lab/tiny");
}
