#pragma once

#include <map>
#include <vector>

#include "gputrain/train/shards/parameter_share.h"

namespace gputrain::train {

/// Gathers sharded parameters, and sums their gradients into the shares.
///
/// Ranks may run other blocks than their neighbours, more passes, or none. So the work goes in rounds. In each, the
/// hosts tell each other through the control channel what they need, and then all start the same collectives.
class ShareExchange {
 public:
  /// Places in the list of shares, in rising order.
  using Numbers = std::vector<std::size_t>;

  ShareExchange(comm::Communicator& ranks, const std::vector<ParameterShare*>& shares)
      : ranks_(ranks), shares_(shares) {}

  /// One round, which fills the shares `now`, and starts to gather those that will probably come `next`.
  void gather(const Numbers& now, const Numbers& next);
  /// The next round starts its sum.
  void add_gradient(std::size_t number, torch::Tensor gradient);
  /// Takes part in rounds until every rank has called it, and completes the sums. Gives the parameters for which any
  /// rank has had a gradient.
  std::vector<bool> finish();
  /// Forgets all that is under way.
  void abandon();

 private:
  /// One collective. Its buffer has a row for each rank, in which the shares lie behind each other.
  struct Message {
    Numbers numbers;
    torch::Tensor rows;
    comm::Communicator::Pending work;
  };

  /// Returns whether all ranks are done.
  bool round(const Numbers& now, const Numbers& next, bool is_done);
  /// Divides `numbers` among messages. Those for which `kind_of` differs do not share one.
  std::vector<Numbers> bundle(const Numbers& numbers, const std::function<int(const ParameterShare&)>& kind_of) const;
  std::vector<Message> start_gather(const Numbers& numbers);
  void wait_for(const std::vector<Message>& messages);
  void unpack(const Message& message);
  torch::Tensor take_rows_of_gradient(std::size_t number);
  void start_sums(const Numbers& numbers);
  void complete_sums();

  comm::Communicator& ranks_;
  const std::vector<ParameterShare*>& shares_;
  std::map<Numbers, std::vector<Message>> arriving_;
  std::map<std::size_t, torch::Tensor> gradients_;
  std::vector<Message> sums_;
  std::vector<bool> used_;
};

}  // namespace gputrain::train
