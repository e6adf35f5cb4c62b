// test-decoder MODEL TOKENS OUTPUT PRECISION [recompute] [ADAPTER]: writes the logits, the loss and the gradients for
// all examples of a token file, packed into rows in their order.
#include <numeric>
#include <torch/csrc/autograd/autograd.h>

#include "gputrain/comm/communicator.h"
#include "gputrain/language/model_folder.h"
#include "gputrain/language/packing.h"
#include "gputrain/train/tuning.h"

int main(int argc, char** argv) {
  using namespace gputrain;  // NOLINT(google-build-using-namespace)
  const std::vector<std::string> words(argv + 1, argv + argc);
  return run([&](Group& group) {
    constexpr std::int64_t kRowLength = 4096;
    const bool recomputes = words.size() > 4 && words[4] == "recompute";
    const auto adapter =
        words.size() > (recomputes ? 5 : 4) ? language::read_adapter(words.back()) : language::Adapter{};
    const auto model = language::read_model(words.at(0), language::read_decoder_config(words.at(0)));
    language::Decoder decoder(model.config, {.lora = adapter.options(),
                                             .dtype = train::agree_on_precision(group.communicator(), words.at(3)),
                                             .recompute = recomputes,
                                             .capability = group.communicator().gpu().capability});
    decoder.to(group.device());
    language::load_decoder(decoder, model, adapter.tensors, 0);

    const auto file = std::make_shared<datasets::TokenFile>(words.at(1), kRowLength);
    std::vector<std::size_t> examples(file->size());
    std::iota(examples.begin(), examples.end(), 0);
    const language::PackedRows rows(file, examples, kRowLength);
    TORCH_CHECK(rows.size() == 1, "the examples must fit one row");
    const language::TokenBatch batch = language::flatten_rows(rows.load(std::vector<Sample>(1)), group.device());

    const torch::Tensor loss = decoder.loss(batch) / batch.targets.numel();
    loss.backward();
    models::Tensors results = {{"loss", loss}, {"logits", decoder.logits(batch).to(torch::kFloat32)}};
    torch::Tensor trained;
    for (const auto& [name, parameter] : models::state_of(decoder)) {
      if (parameter.grad().defined()) results[name] = (trained = parameter).grad();
    }
    models::Metadata facts;
    try {
      torch::autograd::grad({decoder.loss(batch)}, {trained}, {}, true, /*create_graph=*/true);
    } catch (const c10::Error& error) {
      facts["second_order"] = error.what_without_backtrace();
    }
    core::replace_file(words.at(2), [&](core::OutputFile& output) {
      models::write_tensors(results, facts, [&](std::string_view piece) { output.write(piece); });
    });
    return 0;
  });
}
