#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gputrain::formats {

/// One tensor of a safetensors file. `bytes` are in row-major order and belong to the caller.
struct TensorRecord {
  std::string name;
  std::string dtype;  ///< "F32", "BF16", "I64" and so on.
  std::vector<std::int64_t> shape;
  std::string_view bytes;
};

struct Safetensors {
  std::vector<TensorRecord> tensors;
  std::map<std::string, std::string> metadata;
};

/// Bytes an element, or 0 for a type that is not known.
std::size_t element_size(const std::string& dtype);

/// Hands the file to `sink` piece by piece. Equal content gives equal bytes. With `bytes_of`, the records need no
/// bytes: it gives those of each when its turn comes.
void write_safetensors(Safetensors content, const std::function<void(std::string_view)>& sink,
                       const std::function<std::string_view(const TensorRecord&)>& bytes_of = {});

/// The records point into `file`. `name` is for errors.
Safetensors parse_safetensors(std::string_view file, const std::string& name);

/// Reads a file such as model.safetensors.index.json: for each tensor, the file beside the index that holds it.
std::map<std::string, std::string> parse_shard_index(std::string_view text, const std::string& name);

}  // namespace gputrain::formats
