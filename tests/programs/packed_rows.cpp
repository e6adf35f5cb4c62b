// test-packed_rows MODEL DATA SEQ_LEN HOLD_OUT BATCH_SIZE STEPS: prints what gputrain-finetune trains on in each step
// with the seed 0, and what it holds out. Both are lists of rows, with each row's tokens and their roles.
#include "gputrain/data/sampler.h"
#include "gputrain/datasets/hub.h"
#include "gputrain/datasets/token_cache.h"
#include "gputrain/formats/json.h"
#include "gputrain/language/packing.h"

namespace {

using namespace gputrain;  // NOLINT(google-build-using-namespace)

Json row_of(const Dataset& rows, Sample sample) {
  Json pair;
  for (const torch::Tensor& tensor : rows.load({&sample, 1})) {
    const torch::Tensor wide = tensor.to(torch::kInt32);
    pair.push_back(std::vector(wide.const_data_ptr<int>(), wide.const_data_ptr<int>() + wide.numel()));
  }
  return pair;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const auto environment = Environment::current();
  const std::int64_t length = std::stoll(words.at(2));
  const auto file =
      datasets::open_tokens({words.at(1), datasets::resolve_model(words.at(0), environment), length}, environment);
  const language::ExampleSplit split = language::split_examples(*file, std::stod(words.at(3)));
  const language::PackedRows training(file, split.training, length), held_out(file, split.held_out, length);
  Json result = {{"steps", Json::array()}, {"held_out", Json::array()}};
  const Sampler sampler(training.size(), {.batch_size = std::stoll(words.at(4))});
  Position position;
  for (int step = 0; step < std::stoi(words.at(5)); ++step, position = sampler.after(position)) {
    for (const Sample& sample : sampler.samples(position, 0, 1))
      result["steps"][step].push_back(row_of(training, sample));
  }
  for (std::int64_t row = 0; row < held_out.size(); ++row) result["held_out"].push_back(row_of(held_out, {row}));
  fmt::print("{}\n", result.dump());
}
