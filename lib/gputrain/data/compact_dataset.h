#pragma once

#include <functional>
#include <memory>

#include "gputrain/data/dataset.h"

namespace gputrain::data {

/// Turns a compact batch into an ordinary one, on the device. It never makes the host wait, so a graph can hold it.
using Expand = std::function<Batch(const Batch&)>;

/// A dataset whose batches can travel to a GPU in a smaller form, with the same shapes for every sample.
class CompactDataset : public Dataset {
 public:
  virtual Batch load_compact(std::span<const Sample> samples) const = 0;
  virtual Expand expander(torch::Device device) const = 0;
};

/// A dataset whose batches reach the loss function on the host, which uploads what it needs.
class HostDataset : public Dataset {};

/// What to load, and what to do with it on the device.
struct Transfer {
  std::shared_ptr<const Dataset> dataset;
  /// Empty where `dataset` gives ordinary batches.
  Expand expand;
};

/// The compact form, where the dataset has one and the device is a GPU.
Transfer plan_transfer(std::shared_ptr<const Dataset> dataset, torch::Device device);

}  // namespace gputrain::data
