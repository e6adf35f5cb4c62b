#pragma once

#include "gputrain/train/optim/custom_optimizer.h"
#include "gputrain/train/optim/update_strategy.h"

namespace gputrain::train {

/// The optimizer's state for the shards that this rank updates, the loss scale, and the update itself.
class Optimizer {
 public:
  /// The part of a slot that lies in this rank's shard.
  struct Piece {
    std::size_t slot = 0;
    std::size_t group = 0;
    const Bucket* bucket = nullptr;
    torch::Tensor weights;
    torch::Tensor gradients;
    std::vector<torch::Tensor> moments;
    torch::Tensor step;
  };

  Optimizer(const Setup& setup, const Replica& replica, const UpdateStrategy& strategy);

  /// What the summed loss is multiplied by before its backward pass: one over the batch size, which keeps gradients in
  /// the range of a mean's, times the loss scale.
  torch::Tensor gradient_factor() const {
    return scales_loss_ ? loss_scale_ * inverse_batch_size_ : inverse_batch_size_;
  }
  /// The number and the learning rate of the coming step.
  void prepare(std::int64_t number, double lr);
  double learning_rate() const { return lr_; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  /// Its weight decay is filled in.
  const ParameterGroup& group(std::size_t index) const { return groups_[index]; }

  /// Makes no update if the loss is not finite, or with a loss scale if a gradient is not. Unless it runs the user's
  /// code, it never makes the host wait for a GPU, so a graph can hold it.
  void step(const StepTotals& reduced);

  /// Null unless the user has given one. Then there are no moments.
  CustomOptimizer* custom() { return custom_ ? &*custom_ : nullptr; }
  const std::vector<std::string>& moment_names() const { return moment_names_; }
  /// This rank's shard.
  const torch::Tensor& moment(std::size_t moment, std::size_t bucket) const { return moments_[moment][bucket]; }
  /// How many updates each slot has had, the loss scale, and the steps since that last changed.
  torch::Tensor steps() const { return steps_; }
  torch::Tensor loss_scale() const { return loss_scale_; }
  torch::Tensor good_steps() const { return good_steps_; }
  /// Those three, and this rank's moments.
  std::vector<torch::Tensor> state() const;

  /// Another thread or stream is copying the moments and master weights. `wait` orders what follows it behind that.
  void begin_snapshot(std::function<void()> wait) { wait_for_snapshot_ = std::move(wait); }
  /// On the CPU this must come before the reduction, after which any rank may update them.
  void wait_for_snapshot() {
    if (wait_for_snapshot_) std::exchange(wait_for_snapshot_, {})();
  }

 private:
  void cut_pieces();
  torch::Tensor gradient_norm() const;
  void divide_gradients(const torch::Tensor& divisor) const;
  void show_gradients(const StepTotals& reduced) const;
  void update_group(std::size_t group, const StepTotals& reduced, const torch::Tensor& divisor,
                    const torch::Tensor& skip);

  const Setup& setup_;
  const Replica& replica_;
  const TrainerOptions& options_;
  const UpdateStrategy& strategy_;
  torch::Device device_;
  bool scales_loss_;
  std::vector<ParameterGroup> groups_;
  std::vector<std::string> moment_names_;
  std::vector<std::vector<torch::Tensor>> moments_;  // by moment, then bucket
  std::vector<Piece> pieces_;
  std::optional<CustomOptimizer> custom_;
  std::int64_t number_ = 0;
  double lr_ = 0;
  torch::Tensor device_lr_;
  torch::Tensor steps_;
  torch::Tensor inverse_batch_size_;
  torch::Tensor loss_scale_;
  torch::Tensor good_steps_;
  std::function<void()> wait_for_snapshot_;
};

}  // namespace gputrain::train
