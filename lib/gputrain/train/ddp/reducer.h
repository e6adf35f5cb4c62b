#pragma once

#include <mutex>
#include <vector>

#include "gputrain/train/data_parallel.h"
#include "gputrain/train/ddp/gradient_queue.h"
#include "gputrain/train/ddp/replica.h"

namespace gputrain::train {

/// One step's totals over all ranks.
struct StepTotals {
  /// The places in `totals`. The update writes the loss scale. From `kUsers` on, how many ranks used each slot.
  static constexpr std::int64_t kLossSum = 0, kWeight = 1, kLossScale = 2, kUsers = 3;

  /// On the device, in float64.
  torch::Tensor totals;
  std::vector<bool> used;

  torch::Tensor loss_sum() const { return totals[kLossSum]; }
  torch::Tensor weight() const { return totals[kWeight]; }
};

/// Gathers each gradient into its bucket as the backward pass produces it, and sums a bucket over the ranks as soon
/// as it is whole.
class Reducer {
 public:
  enum class Mode {
    all_reduce,      ///< Every rank gets all of each sum.
    reduce_scatter,  ///< Each gets its own range.
    none,            ///< The update reads the other ranks' gradients itself.
    by_block,        ///< The replica's sharded parameters sum their own.
  };

  Reducer(Replica& replica, Mode mode, bool compress);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer();

  /// Starts a step. The first `backward` does that otherwise.
  void begin();
  /// Adds the gradient of `scale * loss.sum`. The step's last one starts the sums.
  void backward(const Loss& loss, const torch::Tensor& scale, bool is_last);
  /// Completes the sums, and hands out rank 0's buffers.
  StepTotals finish();
  /// Forgets the step that is under way.
  void abandon();

  /// How many buckets' sums have been started in this step.
  std::size_t started() const { return started_; }

 private:
  void take_gradient(std::size_t index);
  bool sums_buckets() const { return mode_ == Mode::all_reduce || mode_ == Mode::reduce_scatter; }
  void start_sum(comm::Communicator::Mode when);

  Replica& replica_;
  comm::Communicator& comm_;
  Mode mode_;
  bool in_step_ = false;
  bool sending_ = false;
  std::mutex mutex_;
  std::vector<bool> filled_;
  std::vector<bool> arrived_;
  std::vector<std::size_t> awaited_;
  std::vector<GradientQueue> queues_;
  std::size_t started_ = 0;
  std::vector<comm::Communicator::Pending> sums_;
  std::vector<torch::Tensor> compressed_;
  torch::Tensor fresh_totals_;
  torch::Tensor totals_;
};

}  // namespace gputrain::train
