#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "gputrain/core/files.h"

namespace gputrain::formats {

/// The tensors of a dict that `torch.save` wrote. Those of an inner dict have its key and a dot before their names.
/// Every tensor lies inside its storage.
struct TorchFile {
  struct Tensor {
    std::string type;  ///< As c10 names it: "Float", "BFloat16", "Long" and so on.
    std::string storage;
    /// In elements.
    std::int64_t offset = 0;
    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;
  };

  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> storages;
  /// The inner dicts that hold tensors, such as "state_dict.".
  std::set<std::string> wrappers;
  /// The names of entries that are neither tensors nor dicts.
  std::set<std::string> others;
};

bool is_torch_file(std::string_view bytes);

/// Reads the zip format and the one before PyTorch 1.6, and executes nothing. Where a training checkpoint has the
/// model under one of the usual keys, such as "state_dict", it reads that alone, unless `whole` is set.
TorchFile read_torch_file(const Path& path, bool whole = false);

}  // namespace gputrain::formats
