#include "gputrain/models/tensor_file.h"

#include <algorithm>
#include <fmt/format.h>
#include <sys/mman.h>
#include <torch/types.h>
#include <unistd.h>

#include "gputrain/core/error.h"
#include "gputrain/core/mapped_file.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/formats/safetensors.h"
#include "gputrain/formats/torch_file.h"
#include "gputrain/formats/weight_format.h"

namespace gputrain::models {

namespace {

const std::map<std::string, torch::Dtype>& dtypes() {
  static const std::map<std::string, torch::Dtype> table = {
      {"F64", torch::kFloat64}, {"F32", torch::kFloat32}, {"F16", torch::kFloat16},     {"BF16", torch::kBFloat16},
      {"I64", torch::kInt64},   {"I32", torch::kInt32},   {"I16", torch::kInt16},       {"I8", torch::kInt8},
      {"U8", torch::kUInt8},    {"BOOL", torch::kBool},   {"C64", torch::kComplexFloat}};
  return table;
}

/// What a view of a mapped file holds on to.
struct MappedBytes {
  std::shared_ptr<core::MappedFile> file;
  std::string_view bytes;
};

void release_mapped_bytes(void* context) { delete static_cast<MappedBytes*>(context); }

torch::Dtype dtype_named(const std::string& name) {
  for (int code = 0; code < c10::NumScalarTypes; ++code) {
    if (name == c10::toString(static_cast<torch::Dtype>(code))) return static_cast<torch::Dtype>(code);
  }
  throw InputError("this LibTorch has no type " + name, "save the weights as float32");
}

TensorFile read_pickled_tensors(const Path& path, bool whole) {
  const auto file = std::make_shared<formats::TorchFile>(formats::read_torch_file(path, whole));
  TensorFile result{.wrappers = std::move(file->wrappers), .others = std::move(file->others)};
  for (const auto& [name, tensor] : file->tensors) {
    const torch::Dtype dtype = dtype_named(tensor.type);
    char* first = file->storages.at(tensor.storage).data() + tensor.offset * c10::elementSize(dtype);
    result.tensors[name] = torch::from_blob(first, tensor.shape, tensor.strides, [file](void*) {}, dtype);
  }
  return result;
}

formats::WeightFormat format_of(const Path& file) {
  return formats::weight_format(core::MappedFile(file).bytes(), file);
}

TensorFile read_shards(const Path& index) {
  std::map<std::string, TensorFile> shards;
  TensorFile result;
  for (const auto& [name, shard] : formats::parse_shard_index(core::MappedFile(index).bytes(), index)) {
    const Path file = index.parent_path() / shard;
    if (!shards.contains(shard)) {
      if (std::error_code absent; !std::filesystem::exists(file, absent)) {
        throw InputError(
            fmt::format("{} is an index of shards, and its shard {:.200} is missing", index.string(), shard),
            "put all shards that it names into the same folder");
      }
      const bool pickled = format_of(file) == formats::WeightFormat::torch;
      shards[shard] = pickled ? read_pickled_tensors(file, true) : read_tensors(file);
      result.metadata.merge(shards[shard].metadata);
    }
    const auto found = shards[shard].tensors.find(name);
    if (found == shards[shard].tensors.end()) {
      throw InputError(
          fmt::format("the shard {} lacks {:.80}, which {} places there", file.string(), name, index.string()),
          "take the index and all shards from the same download");
    }
    result.tensors.insert(*found);
  }
  return result;
}

Path weights_in(const Path& folder) {
  for (const char* name :
       {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (std::error_code absent; std::filesystem::exists(std::filesystem::symlink_status(folder / name, absent)))
      return folder / name;
  }
  throw InputError(
      folder.string() + " is a folder with no model.safetensors, pytorch_model.bin or index of their shards",
      "name the file of weights itself");
}

}  // namespace

Tensors state_of(const torch::nn::Module& model) {
  Tensors state;
  for (const auto& named : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : named) {
      if (item.value().defined()) state[item.key()] = item.value();
    }
  }
  return state;
}

void write_tensors(const Tensors& tensors, Metadata metadata, const std::function<void(std::string_view)>& sink,
                   const Fetch& fetch) {
  metadata["format"] = "pt";  // Hugging Face's loaders ask for it
  formats::Safetensors content{.metadata = std::move(metadata)};
  for (const auto& [name, tensor] : tensors) {
    const auto dtype =
        std::ranges::find_if(dtypes(), [&](const auto& entry) { return entry.second == tensor.scalar_type(); });
    if (dtype == dtypes().end())
      throw InputError(name + " has a type that safetensors cannot hold", "convert it to a plain type");
    content.tensors.push_back({name, dtype->first, tensor.sizes().vec()});
  }
  torch::Tensor dense;
  formats::write_safetensors(std::move(content), sink, [&](const formats::TensorRecord& record) {
    if (dense.defined()) forget_pages(std::exchange(dense, {}));
    dense = (fetch ? fetch(record.name) : tensors.at(record.name)).detach().cpu().contiguous();
    return std::string_view(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  });
}

std::string digest_of(const torch::nn::Module& model, const std::string& except) {
  Tensors state = state_of(model);
  std::erase_if(state, [&](const auto& entry) { return entry.first.starts_with(except + "."); });
  formats::Checksum checksum;
  write_tensors(state, {}, [&](std::string_view piece) { checksum.add(piece); });
  return checksum.hex().substr(0, 12);
}

TensorFile read_tensors(const Path& file) {
  const auto mapped = std::make_shared<core::MappedFile>(file);
  formats::Safetensors content = formats::parse_safetensors(mapped->bytes(), file);
  TensorFile result{.metadata = std::move(content.metadata)};
  for (const formats::TensorRecord& record : content.tensors) {
    const torch::Tensor view = at::for_blob(const_cast<char*>(record.bytes.data()), record.shape)
                                   .context(new MappedBytes{mapped, record.bytes}, release_mapped_bytes)
                                   .options(dtypes().at(record.dtype))
                                   .make_tensor();
    if (reinterpret_cast<std::uintptr_t>(record.bytes.data()) % view.element_size() == 0) {
      result.tensors[record.name] = view;
    } else {  // other writers need not align their tensors
      result.tensors[record.name] = torch::empty_like(view);
      record.bytes.copy(static_cast<char*>(result.tensors[record.name].data_ptr()), record.bytes.size());
    }
  }
  return result;
}

void forget_pages(const torch::Tensor& tensor) {
  const auto* mapped = tensor.storage().data_ptr().cast_context<MappedBytes>(release_mapped_bytes);
  if (mapped == nullptr) return;
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(mapped->bytes.data()) % ::getpagesize();
  ::madvise(const_cast<char*>(mapped->bytes.data()) - lead, lead + mapped->bytes.size(), MADV_DONTNEED);
}

TensorFile read_model_tensors(const Path& path, bool whole) {
  std::error_code absent;
  const Path file = std::filesystem::is_directory(path, absent) ? weights_in(path) : path;
  const formats::WeightFormat format = format_of(file);
  if (format == formats::WeightFormat::shard_index) return read_shards(file);
  return format == formats::WeightFormat::torch ? read_pickled_tensors(file, whole) : read_tensors(file);
}

}  // namespace gputrain::models
