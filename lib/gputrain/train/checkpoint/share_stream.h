#pragma once

#include <vector>

#include "gputrain/train/shards/parameter_share.h"

namespace gputrain::train {

/// Brings sharded tensors to rank 0 one at a time, as it writes them to a file.
class ShareStream {
 public:
  explicit ShareStream(comm::Channel& channel) : channel_(channel) {}

  /// Offers `values`, which are laid out like the share of `parameter`. All ranks add the same. The result stands for
  /// the whole tensor in a snapshot: it has its shape, and the type `dtype`.
  torch::Tensor add(const torch::Tensor& parameter, torch::Tensor values, torch::Dtype dtype);
  /// On rank 0: the whole tensor for such a stand-in. Any other tensor is given back as it is.
  torch::Tensor fetch(const torch::Tensor& tensor);
  /// All ranks call it. The others serve rank 0 in here, until it does.
  void close();

 private:
  struct Entry {
    const ParameterShare* share;
    torch::Tensor values;
    torch::Tensor stand_in;
  };

  /// Rank 0 names an entry, and all gather it. There is no result once it names none.
  std::optional<torch::Tensor> gather(std::size_t wanted);

  comm::Channel& channel_;
  std::vector<Entry> entries_;
};

}  // namespace gputrain::train
