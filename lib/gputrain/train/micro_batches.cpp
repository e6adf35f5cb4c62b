#include "gputrain/train/micro_batches.h"

#include "gputrain/core/shares.h"
#include "gputrain/train/ddp/replica.h"

namespace gputrain::train {

namespace {

class RaggedMicroBatches : public Dataset {
 public:
  RaggedMicroBatches(std::shared_ptr<const Dataset> dataset, const MicroBatches& rule)
      : dataset_(std::move(dataset)), rule_(rule) {}

  std::int64_t size() const override { return dataset_->size(); }
  bool is_ragged() const override { return true; }

  Batch load(std::span<const Sample> samples) const override {
    const std::int64_t passes = rule_.passes_for(std::ssize(samples));
    Batch all;
    for (std::int64_t pass = 0; pass < passes; ++pass) {
      const core::Share share = core::share_of(std::ssize(samples), pass, passes);
      const Batch part = dataset_->load(samples.subspan(share.begin, share.count));
      if (std::ssize(part) * pass != std::ssize(all)) {
        throw InputError("the dataset's `load` gave different numbers of tensors for the micro-batches of one step",
                         "always return the same number, and join the samples' values inside each tensor");
      }
      all.insert(all.end(), part.begin(), part.end());
    }
    return all;
  }

 private:
  std::shared_ptr<const Dataset> dataset_;
  MicroBatches rule_;
};

}  // namespace

MicroBatches::MicroBatches(const Setup& setup)
    : limit_(setup.options.micro_batch),
      ranks_(setup.group.size()),
      has_batch_norm_(has_batch_norm(*setup.model)),
      in_lockstep_(setup.options.sync_batch_norm && has_batch_norm_ && ranks_ > 1) {}

std::shared_ptr<const Dataset> MicroBatches::source(std::shared_ptr<const Dataset> dataset) const {
  if (!dataset->is_ragged()) return dataset;
  if (in_lockstep_) {
    throw InputError("synchronised batch norm needs empty batches on some ranks, which a ragged dataset cannot give",
                     "switch sync_batch_norm off, or use layer norm");
  }
  return std::make_shared<RaggedMicroBatches>(std::move(dataset), *this);
}

std::int64_t MicroBatches::passes_for(std::int64_t samples) const {
  const std::int64_t passes = limit_ > 0 ? (samples + limit_ - 1) / limit_ : std::min<std::int64_t>(samples, 1);
  return has_batch_norm_ && limit_ > 1 && samples > 1 ? std::min(passes, samples / 2) : passes;
}

std::vector<Batch> MicroBatches::split(const StepInput& input) const {
  const Batch& batch = input.batch;
  const std::int64_t rows = input.ragged_share ? *input.ragged_share : batch[0].size(0);
  const std::int64_t passes = passes_for(in_lockstep_ ? core::share_of(input.samples, 0, ranks_).count : rows);
  if (passes == 1) return {batch};
  std::vector<Batch> parts(passes);
  for (std::int64_t pass = 0; pass < passes; ++pass) {
    const core::Share share = core::share_of(input.ragged_share ? std::ssize(batch) : rows, pass, passes);
    if (input.ragged_share) {
      parts[pass].assign(batch.begin() + share.begin, batch.begin() + share.begin + share.count);
    } else {
      for (const torch::Tensor& tensor : batch) parts[pass].push_back(tensor.narrow(0, share.begin, share.count));
    }
  }
  return parts;
}

}  // namespace gputrain::train
