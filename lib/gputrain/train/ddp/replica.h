#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <torch/nn/module.h>
#include <vector>

#include "gputrain/comm/communicator.h"
#include "gputrain/comm/group.h"
#include "gputrain/models/tensor_file.h"

namespace gputrain::train {

class ShardedParameters;

/// One trained parameter's place in its bucket. The views have the parameter's shape and strides, or if it is sharded
/// those of this rank's share.
struct Slot {
  std::string name;
  torch::Tensor parameter;
  torch::Dtype own_dtype;
  std::size_t bucket = 0;
  std::int64_t offset = 0;
  torch::Tensor weights;
  torch::Tensor gradient;
  /// `name` is the first. A tied parameter has more.
  std::vector<std::string> names;

  torch::Tensor view_in(const torch::Tensor& flat) const {
    return flat.as_strided(weights.sizes(), weights.strides(), flat.storage_offset() + offset);
  }
};

/// Flat buffers for a run of parameters. Their length is a multiple of the number of ranks.
struct Bucket {
  std::vector<std::size_t> slots;
  torch::Tensor weights;
  torch::Tensor gradients;
  /// The 16-bit copy that the model computes with, if `weights` are masters.
  torch::Tensor working;
};

struct ReplicaOptions {
  std::int64_t bucket_bytes = std::int64_t{25} << 20U;
  bool sync_batch_norm = false;
  /// Keeps float32 masters of 16-bit parameters.
  bool masters = false;
  /// Linear and convolution layers compute with copies of this 16-bit type, which saves autocast's casts at each step.
  std::optional<torch::Dtype> half_weights;
  /// Without it, there is one bucket for each type.
  bool split_into_buckets = true;
  bool broadcast_frozen = true;
  /// With them, the buckets hold only this rank's shares.
  ShardedParameters* shards = nullptr;
};

/// Where the buckets lie: in this rank's own memory, unless a derived class has another place. All ranks make each
/// call.
class BucketStorage {
 public:
  explicit BucketStorage(comm::Communicator& ranks) : comm_(ranks) {}
  virtual ~BucketStorage() = default;

  /// Flat and zeroed.
  virtual torch::Tensor allocate(std::int64_t length, torch::Dtype dtype) const;
  virtual torch::Tensor allocate_gradients(std::int64_t length, torch::Dtype master, torch::Dtype /*working*/) const {
    return allocate(length, master);
  }
  /// Gives every rank rank 0's weights, and their 16-bit copy.
  virtual void broadcast_weights(const Bucket& bucket) const;
  /// Whether a model may keep its parameters here after training.
  virtual bool can_keep_parameters() const { return true; }

 protected:
  comm::Communicator& comm_;
};

/// This rank's copy of a model, laid out in flat buffers and equal to rank 0's.
class Replica {
 public:
  Replica(Group& group, std::shared_ptr<torch::nn::Module> model, const ReplicaOptions& options,
          const BucketStorage& storage);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  /// Gives the model back private parameters of their own type.
  ~Replica();

  comm::Communicator& communicator() const { return group_.communicator(); }
  const torch::nn::Module& model() const { return *model_; }
  /// Null unless the parameters are sharded.
  ShardedParameters* shards() const { return options_.shards; }
  const std::vector<Slot>& slots() const { return slots_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }
  const std::vector<torch::Tensor>& frozen() const { return frozen_; }
  /// The bytes of all the model's buffers.
  const torch::Tensor& flat_buffers() const { return flat_buffers_; }

  /// Gives every rank rank 0's weights, frozen parameters and buffers. Shares stay as they are.
  void broadcast_from_rank_zero();
  void broadcast_buffers();

 private:
  void plan_buckets();
  void fill(Bucket& bucket, std::int64_t length, torch::Dtype working);
  void flatten_buffers();

  Group& group_;
  std::shared_ptr<torch::nn::Module> model_;
  ReplicaOptions options_;
  const BucketStorage& storage_;
  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
  std::vector<torch::Tensor> frozen_;
  std::vector<torch::Tensor> buffers_;
  torch::Tensor flat_buffers_;
};

struct TrainedParameter {
  /// A tied parameter has several.
  std::vector<std::string> names;
  torch::Tensor tensor;
};

/// Throws an InputError if there is none.
std::vector<TrainedParameter> trained_parameters(const torch::nn::Module& model);
/// A line for each parameter and buffer: name, type, shape, and whether it is frozen.
std::vector<std::string> describe_model(const torch::nn::Module& model);
/// The float32 parameters that autocast would cast anyway, unless another layer shares them.
std::set<const void*> half_precision_parameters(const torch::nn::Module& model);
bool has_batch_norm(const torch::nn::Module& model);

}  // namespace gputrain::train
