#include "gputrain/language/model_folder.h"

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/ranges.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/models/parameter_shard.h"

namespace gputrain::language {

namespace {

using torch::Tensor;

models::Tensors shapes_of(const DecoderConfig& config, const LoraOptions& lora) {
  return models::state_of(Decoder(config, {.lora = lora, .shapes_only = true}));
}

void require_tensors(const models::Tensors& found, const models::Tensors& wanted, const std::string& holder,
                     const std::string& remedy) {
  for (const auto& [name, tensor] : found) {
    if (!wanted.contains(name))
      throw InputError(fmt::format("{} has {:.200}, for which the model has no place", holder, name), remedy);
    if (!tensor.is_floating_point()) {
      throw InputError(fmt::format("{} has {} as {}", holder, name, c10::toString(tensor.scalar_type())),
                       "use weights that are not quantized");
    }
    if (tensor.sizes() != wanted.at(name).sizes()) {
      throw InputError(
          fmt::format("{} has {} with the shape [{}], where [{}] is needed", holder, name,
                      fmt::join(tensor.sizes().vec(), ", "), fmt::join(wanted.at(name).sizes().vec(), ", ")),
          remedy);
    }
  }
  for (const auto& [name, tensor] : wanted) {
    if (!found.contains(name)) throw InputError(fmt::format("{} lacks {}", holder, name), remedy);
  }
}

// A file may hold a tied matrix under either name, or under both.
void drop_tied_head(models::Tensors& tensors, const Path& folder) {
  const auto head = tensors.extract("lm_head.weight");
  if (head.empty()) return;
  const Tensor& embedding = tensors.try_emplace("model.embed_tokens.weight", head.mapped()).first->second;
  if (embedding.equal(head.mapped())) return;
  throw InputError(fmt::format("config.json sets tie_word_embeddings, but the head in {} differs from the embedding",
                               folder.string()),
                   "set it to false");
}

}  // namespace

StoredModel read_model(const Path& folder, DecoderConfig config) {
  models::TensorFile file = models::read_model_tensors(folder);
  // Old versions of transformers saved this table, which follows from config.json.
  std::erase_if(file.tensors, [](const auto& entry) { return entry.first.ends_with("rotary_emb.inv_freq"); });
  if (config.tied_embeddings) drop_tied_head(file.tensors, folder);
  require_tensors(file.tensors, shapes_of(config, {}), folder,
                  "config.json and the weights must be those of one model, as save_pretrained writes them");
  return {folder, std::move(config), std::move(file.tensors), std::move(file.metadata)};
}

void check_adapter_fits(const Adapter& adapter, const DecoderConfig& config) {
  if (adapter.tensors.empty()) return;
  models::Tensors wanted = shapes_of(config, adapter.options());
  std::erase_if(wanted, [](const auto& entry) { return !is_lora_parameter(entry.first); });
  require_tensors(
      adapter.tensors, wanted, "the adapter",
      "give the --model that it was trained on; an adapter on the head or the embedding is not implemented");
}

std::string sampled_digest(const models::Tensors& tensors) {
  constexpr std::int64_t kSamples = 8, kValues = 256;
  formats::Checksum checksum;
  for (const auto& [name, tensor] : tensors) {
    const Tensor flat = tensor.reshape(-1);
    const std::int64_t length = std::min(kValues, flat.numel());
    checksum.add(name);
    for (std::int64_t sample = 0; sample < kSamples; ++sample) {
      const Tensor part = flat.narrow(0, (flat.numel() - length) * sample / (kSamples - 1), length).contiguous();
      checksum.add({static_cast<const char*>(part.const_data_ptr()), part.nbytes()});
    }
  }
  return checksum.hex().substr(0, 12);
}

void load_decoder(Decoder& decoder, const StoredModel& model, const models::Tensors& adapter, std::uint64_t seed) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  for (const auto& [name, parameter] : models::state_of(decoder)) {
    if (!is_lora_parameter(name) || !adapter.empty()) {
      models::assign(parameter, (is_lora_parameter(name) ? adapter : model.tensors).at(name));
      continue;
    }
    const Tensor first = torch::zeros(parameter.sizes());
    const double bound = 1 / std::sqrt(static_cast<double>(parameter.size(1)));
    models::assign(parameter, name.ends_with(".lora_A.weight") ? first.uniform_(-bound, bound, generator) : first);
  }
}

double write_model(const StoredModel& model, const Adapter& adapter, torch::Dtype dtype, const Path& folder) {
  double change = 0, error = 0;
  models::Tensors shapes;
  for (const auto& [name, tensor] : model.tensors) shapes[name] = torch::empty({}, dtype).expand(tensor.sizes());
  core::replace_file(folder / "model.safetensors", [&](core::OutputFile& file) {
    models::write_tensors(
        shapes, model.metadata, [&](std::string_view piece) { file.write(piece); },
        [&](const std::string& name) {
          const Tensor& stored = model.tensors.at(name);
          const Tensor merged = merged_weight(adapter, name, stored);
          Tensor converted = merged.to(dtype);
          if (!merged.is_same(stored)) {
            change = std::hypot(change, (merged - stored).norm().item<double>());
            error = std::hypot(error, (merged - converted).norm().item<double>());
          }
          models::forget_pages(stored);
          return converted;
        });
  });
  Json config = model.config.json;
  // transformers 4 reads the first, and 5 the second.
  config["torch_dtype"] = config["dtype"] = c10::getDtypeNames(dtype).first;
  core::replace_file(folder / "config.json", formats::to_text(config, 2) + "\n");
  return change > 0 ? error / change : 0;
}

void copy_tokenizer(const Path& from, const Path& to) {
  for (const char* name :
       {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json", "special_tokens_map.json",
        "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja", "generation_config.json"}) {
    if (std::filesystem::exists(from / name)) core::replace_file(to / name, core::read_file(from / name));
  }
}

void replace_folder(const Path& folder, const std::function<void(const Path&)>& fill) {
  const Path partial = folder.parent_path() / (".partial-" + folder.filename().string());
  core::try_remove(partial);
  core::make_directories(partial);
  try {
    fill(partial);
  } catch (...) {
    core::try_remove(partial);
    throw;
  }
  core::try_remove(folder);
  core::rename_path(partial, folder);
  core::sync_directory(folder.parent_path());
}

}  // namespace gputrain::language
