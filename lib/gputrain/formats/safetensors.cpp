#include "gputrain/formats/safetensors.h"

#include <algorithm>
#include <cstring>
#include <fmt/format.h>
#include <numeric>

#include "gputrain/core/error.h"
#include "gputrain/core/files.h"
#include "gputrain/formats/json.h"

namespace gputrain::formats {

namespace {

constexpr std::uint64_t kMaxHeader = 100'000'000;  // the format's own limit
constexpr std::size_t kPrefix = sizeof(std::uint64_t);

TensorRecord record_of(const std::string& name, const Json& entry, std::string_view data, const std::string& file) {
  TensorRecord record{name, entry.at("dtype"), entry.at("shape"), {}};
  std::uint64_t size = element_size(record.dtype);
  if (size == 0) {
    throw InputError(fmt::format("{:.80} in {} has the unsupported type {:.20}", name, file, record.dtype),
                     "use weights that are not quantised, in float32, bfloat16 or float16");
  }
  bool absurd = false;
  for (const std::int64_t length : record.shape) absurd |= length < 0 || __builtin_mul_overflow(size, length, &size);
  const std::uint64_t begin = entry.at("data_offsets").at(0);
  const std::uint64_t end = entry.at("data_offsets").at(1);
  if (absurd || begin > end || end > data.size() || end - begin != size) {
    throw std::runtime_error(fmt::format("the data of {:.80} is cut short or has the wrong size", name));
  }
  record.bytes = data.substr(begin, size);
  return record;
}

std::size_t size_of(const TensorRecord& tensor) {
  return std::accumulate(tensor.shape.begin(), tensor.shape.end(), element_size(tensor.dtype), std::multiplies());
}

}  // namespace

std::size_t element_size(const std::string& dtype) {
  static const std::map<std::string, std::size_t> sizes = {{"F64", 8}, {"I64", 8}, {"C64", 8},  {"F32", 4},
                                                           {"I32", 4}, {"F16", 2}, {"BF16", 2}, {"I16", 2},
                                                           {"I8", 1},  {"U8", 1},  {"BOOL", 1}};
  const auto found = sizes.find(dtype);
  return found == sizes.end() ? 0 : found->second;
}

void write_safetensors(Safetensors content, const std::function<void(std::string_view)>& sink,
                       const std::function<std::string_view(const TensorRecord&)>& bytes_of) {
  // Widest elements first, which keeps every tensor aligned.
  std::ranges::sort(content.tensors, [](const TensorRecord& a, const TensorRecord& b) {
    const auto width_a = element_size(a.dtype);
    const auto width_b = element_size(b.dtype);
    return width_a != width_b ? width_a > width_b : a.name < b.name;
  });
  Json header = {{"__metadata__", content.metadata}};
  std::size_t offset = 0;
  for (const TensorRecord& tensor : content.tensors) {
    header[tensor.name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {offset, offset + size_of(tensor)}}};
    offset += size_of(tensor);
  }
  std::string text = to_text(header);
  text.resize((text.size() + kPrefix - 1) / kPrefix * kPrefix, ' ');
  const std::uint64_t length = text.size();
  sink({reinterpret_cast<const char*>(&length), sizeof length});
  sink(text);
  for (const TensorRecord& tensor : content.tensors) {
    const std::string_view bytes = bytes_of ? bytes_of(tensor) : tensor.bytes;
    if (bytes.size() != size_of(tensor))
      throw std::logic_error("the bytes of " + tensor.name + " do not fit its shape");
    sink(bytes);
  }
}

Safetensors parse_safetensors(std::string_view file, const std::string& name) {
  try {
    std::uint64_t length = 0;
    if (file.size() >= kPrefix) std::memcpy(&length, file.data(), kPrefix);
    if (length == 0 || length > kMaxHeader || length > file.size() - kPrefix)
      throw std::runtime_error("it has no whole header");
    const Json header = Json::parse(file.substr(kPrefix, length));  // never copied, so any depth is safe
    if (!header.is_object() || header.empty()) throw std::runtime_error("its header is not a list of tensors");
    Safetensors content;
    for (const auto& [key, entry] : header.items()) {
      if (key == "__metadata__") {
        if (!entry.is_null()) content.metadata = entry;
      } else {
        content.tensors.push_back(record_of(key, entry, file.substr(kPrefix + length), name));
      }
    }
    return content;
  } catch (const InputError&) {
    throw;
  } catch (const std::exception& error) {
    throw InputError(fmt::format("{} is not a whole safetensors file: {}", name, error.what()),
                     "copy or download it again");
  }
}

std::map<std::string, std::string> parse_shard_index(std::string_view text, const std::string& name) {
  if (text.size() > kMaxHeader) throw InputError(name + " is too large to be an index of shards", "check the path");
  const Json index = parse_object(text, name);
  const auto listed = index.find("weight_map");
  if (listed == index.end() || !listed->is_object() || listed->empty()) {
    throw InputError(name + " is a JSON file, but neither weights nor an index of shards with a weight_map",
                     "name the file of weights, or the folder that holds it");
  }
  std::map<std::string, std::string> shards;
  for (const auto& [tensor, shard] : listed->items()) {
    if (!shard.is_string() || !core::stays_inside(shard.get<std::string>())) {
      throw InputError(fmt::format("the shard index {} gives {:.80} no file in its own folder", name, tensor),
                       "download the index again");
    }
    shards[tensor] = shard;
  }
  return shards;
}

}  // namespace gputrain::formats
