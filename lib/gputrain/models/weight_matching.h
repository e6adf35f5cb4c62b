#pragma once

#include <string>
#include <vector>

#include "gputrain/models/tensor_file.h"

namespace gputrain::models {

struct MatchOptions {
  /// The layer that may keep its own weights, if the file has it in another size or not at all.
  std::string head;
  /// Chooses where several parts of the file fit: a key or a prefix of names, such as "teacher".
  std::string key;
};

struct Match {
  /// The file's tensors, under the model's names.
  Tensors tensors;
  /// All that was done to make them fit, for the log.
  std::vector<std::string> notices;
  bool head_is_new = false;
};

/// Finds the tensors of `model` in `stored`, under whatever prefix they have there. Throws an InputError about `file`
/// if no part of it fits, or if several do.
Match match_weights(const TensorFile& stored, const torch::nn::Module& model, const std::string& file,
                    const MatchOptions& options);

/// Copies the tensors into the model. Returns the notices as one line about `file`, or nothing if there are none.
std::string apply_match(torch::nn::Module& model, const Match& match, const std::string& file);

}  // namespace gputrain::models
