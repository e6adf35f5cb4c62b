#pragma once

#include <set>

#include "gputrain/models/tensor_file.h"

namespace gputrain::train {

/// Notices a model or an optimizer that the program trains with, but has not given to its Run.
class UnsavedTraining {
 public:
  /// Notes the present values of the Run's `weights`, and of every DataParallel's, unless they are among `optimized`.
  UnsavedTraining(const models::Tensors& weights, const std::set<const void*>& optimized);

  /// Warns once if one of them has been trained since then. It waits for the GPU.
  void check();

 private:
  struct Watched {
    std::string name;
    torch::Tensor weight;
    torch::Tensor first_sum;
    bool is_saved = false;
  };
  std::vector<Watched> watched_;
};

}  // namespace gputrain::train
