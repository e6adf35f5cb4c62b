#include "gputrain/models/weights.h"

#include "gputrain/datasets/catalogue.h"
#include "gputrain/models/weight_matching.h"

namespace gputrain {

std::string load_weights(torch::nn::Module& model, const std::filesystem::path& file, const std::string& head) {
  const models::TensorFile stored = models::read_model_tensors(
      datasets::resolve_name(file, datasets::CatalogueItem::Kind::weights, Environment::current()));
  return models::apply_match(model, models::match_weights(stored, model, file, {.head = head}), file);
}

void save_weights(const torch::nn::Module& model, const std::filesystem::path& file) {
  core::replace_file(file, [&](core::OutputFile& output) {
    models::write_tensors(models::state_of(model), {}, [&](std::string_view piece) { output.write(piece); });
  });
}

}  // namespace gputrain
