// test-tokens MODEL DATA MAX_LENGTH [TEMPLATE]: prints what gputrain-finetune would train on, as JSON.

#include <fmt/format.h>

#include "gputrain/core/log.h"
#include "gputrain/core/system_error.h"
#include "gputrain/datasets/hub.h"
#include "gputrain/datasets/token_cache.h"
#include "gputrain/formats/json.h"

using namespace gputrain;  // NOLINT(google-build-using-namespace)

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const Environment environment = Environment::current();
  const Path model = datasets::resolve_model(words.at(0), environment);
  const auto tokens = datasets::open_tokens(
      {words.at(1), model, std::stoll(words.at(2)), words.size() > 3 ? words[3] : ""}, environment);
  Json examples = Json::array();
  for (std::size_t i = 0; i < tokens->size(); ++i) {
    const datasets::TokenExample& example = (*tokens)[i];
    examples.push_back({std::vector(example.tokens.begin(), example.tokens.end()),
                        std::vector<int>(example.trained.begin(), example.trained.end())});
  }
  fmt::print("{}\n", formats::to_text({{"model", model.string()},
                                       {"path", tokens->path().string()},
                                       {"fingerprint", tokens->fingerprint()},
                                       {"description", tokens->describe("data")},
                                       {"examples", examples}}));
  return 0;
} catch (...) {
  const Error error = core::current_error();
  core::log_error(error);
  return error.exit_code();
}
