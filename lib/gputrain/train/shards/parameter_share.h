#pragma once

#include <optional>
#include <string>

#include "gputrain/comm/communicator.h"
#include "gputrain/models/parameter_shard.h"

namespace gputrain::train {

class ShardedParameters;

/// This rank's share of one parameter: a range of its values in row-major order. The last shares are padded with zeros,
/// so that all have one length. The parameter owns it, so it outlives the Trainer.
class ParameterShare : public models::ParameterShard {
 public:
  /// Takes the values out of `parameter`, unless it has a share already.
  static ParameterShare& make(const std::string& name, const torch::Tensor& parameter, comm::Communicator& ranks);
  /// Null if the parameter is whole.
  static ParameterShare* of(const torch::Tensor& parameter);

  ParameterShare(std::string name, const torch::Tensor& parameter, comm::Communicator& ranks);

  const std::string& name() const { return name_; }
  torch::Dtype own_dtype() const override { return own_dtype_; }
  /// The type in which it is gathered.
  torch::Dtype working_dtype() const { return present_.scalar_type(); }
  void set_working_dtype(const torch::Tensor& parameter, torch::Dtype dtype);

  std::int64_t length() const { return length_; }
  const torch::Tensor& values() const { return values_; }
  /// Keeps the values in `place` from now on, in its type.
  void move_to(const torch::Tensor& place) { values_ = place.copy_(values_); }
  /// Whether the values are still those from before the sharding, which only rank 0 has kept.
  bool awaits_first_values() const { return first_values_.has_value(); }
  /// Hands those out. All ranks call it.
  void take_first_values();
  void assign(const torch::Tensor& value) override;

  /// Gives `share` its range of rank 0's `whole`, which has the parameter's shape. All ranks call it. If rank 0's is
  /// undefined, it stands for zeros.
  void scatter(const torch::Tensor& whole, const torch::Tensor& share) const;
  /// The reverse, into rank 0's host memory.
  torch::Tensor gather_on_rank_zero(const torch::Tensor& share) const;
  /// Every `stride`th value of the whole, on the host. All ranks call it.
  torch::Tensor sample(std::int64_t stride) const;
  /// Whether `whole` has the same values in this rank's range.
  bool matches(const torch::Tensor& whole) const;

  /// Takes over the memory of `whole`, which has all shares. Views that a backward pass has saved come to life again.
  void fill(const torch::Tensor& whole);
  bool is_filled() const { return present_.storage().nbytes() > 0; }
  void free();
  /// Unless it is shown, reading the parameter throws.
  void show(const torch::Tensor& parameter, bool shown);

  torch::Tensor run_block(const std::vector<torch::Tensor>& parameters,
                          const std::function<torch::Tensor()>& forward) override;
  void operator()(const torch::autograd::Variable& parameter) override;

  /// During a pass: who runs it, and this parameter's number there.
  ShardedParameters* runner = nullptr;
  std::size_t number = 0;
  /// During a fit: where the ranks' gradients for this share are added up.
  torch::Tensor gradient;

 private:
  /// The part of `whole` that is this rank's, without padding.
  torch::Tensor own_range(const torch::Tensor& whole) const;

  std::string name_;
  comm::Communicator& ranks_;
  std::vector<std::int64_t> shape_;
  std::int64_t count_;
  std::int64_t length_;
  torch::Dtype own_dtype_;
  torch::Tensor values_;
  std::optional<torch::Tensor> first_values_;
  /// The parameter has the storage of one of these two.
  torch::Tensor present_, absent_;
  bool is_shown_ = false;
};

}  // namespace gputrain::train
