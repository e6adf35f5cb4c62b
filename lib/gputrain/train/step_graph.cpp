#include "gputrain/train/step_graph.h"

#include "gputrain/core/log.h"
#include "gputrain/device/streams.h"

namespace gputrain::train {

namespace {

using torch::Tensor;

// The first step lets cuDNN choose its kernels, and cuBLAS take its workspace. The second is like any later one.
constexpr int kWarmUpSteps = 2;
// A graph keeps its memory to itself. One that has more than this share of the GPU's is freed before an eager step or
// an evaluation needs as much again. A smaller one is kept, since capturing it at each short epoch would be felt.
constexpr double kLargeShare = 0.1;

Batch clone_of(const Batch& batch) {
  Batch copy;
  for (const Tensor& tensor : batch) copy.push_back(tensor.clone());
  return copy;
}

std::string first_of_all_ranks(comm::Channel& channel, const std::string& text) {
  return channel.gather_and_decide(text, [](const std::vector<Json>& all) {
    const auto found = std::ranges::find_if(all, [](const Json& theirs) { return theirs != ""; });
    return found == all.end() ? Json("") : *found;
  });
}

}  // namespace

StepGraph::StepGraph(const Setup& setup, TrainingStep& step, BatchShapes shapes)
    : setup_(setup),
      step_(step),
      comm_(setup.group.communicator()),
      accelerator_(*comm_.accelerator()),
      shapes_(shapes),
      modules_(setup.model->modules(/*include_self=*/false)) {
  modules_.push_back(setup.model);
}

// What decides which kernels a step launches, as far as it can be seen from here.
std::vector<std::int64_t> StepGraph::signature_of(const Batch& batch) const {
  std::vector<std::int64_t> signature;
  for (const Tensor& tensor : batch) {
    signature.insert(signature.end(), {static_cast<std::int64_t>(tensor.scalar_type()), tensor.dim()});
    signature.insert(signature.end(), tensor.sizes().begin(), tensor.sizes().end());
  }
  for (const auto& module : modules_) signature.push_back(module->is_training() ? 1 : 0);
  for (const Slot& slot : step_.replica().slots()) signature.push_back(slot.parameter.requires_grad() ? 1 : 0);
  for (const Tensor& parameter : step_.replica().frozen()) signature.push_back(parameter.requires_grad() ? 1 : 0);
  return signature;
}

StepGraph::Plan StepGraph::plan(const StepInput& input) {
  if (given_up_) return Plan::eager;
  if (input.samples != shapes_.samples) {
    if (is_large_) release();
    return Plan::eager;
  }
  if (signature_.empty()) signature_ = signature_of(input.batch);
  const bool changed = signature_ != signature_of(input.batch);
  if ((changed || !shapes_.are_fixed) &&
      !agree(changed ? "a graph cannot follow a change in the batch's shapes, or in which layers train" : ""))
    return Plan::eager;
  if (!checked_ && !reference_) return Plan::warm_up;
  if (!update_) capture(input);
  if (!given_up_ && !checked_) check();
  return given_up_ ? Plan::eager : Plan::replay;
}

void StepGraph::warm_up(const StepInput& input, const std::function<Tensor()>& eagerly) {
  const auto on_capture_stream = [&] {
    const device::SideStreamScope detour(device::side_stream(comm_.device(), device::SideStream::capture));
    return eagerly();
  };
  if (++warm_steps_ < kWarmUpSteps) {
    on_capture_stream();
    return;
  }
  ReferenceStep reference{input, copy_to_host(step_.state())};
  reference.input.batch = clone_of(input.batch);  // the loss function may change it in place
  const Tensor updates = step_.optimizer().steps().clone();
  reference.outcome = {on_capture_stream(), copy_to_host(step_.state())};
  // A step that fp16 skipped would prove nothing about the update.
  if (!updates.equal(step_.optimizer().steps())) reference_ = std::move(reference);
}

bool StepGraph::try_capture(StepInput input, bool dry_run) {
  input.batch = inputs_;
  const comm::Communicator::Capture capturing(comm_, dry_run);
  std::string failure;
  try {
    const device::SideStreamScope detour(device::side_stream(comm_.device(), device::SideStream::capture));
    const auto gradients = [&] {
      step_.compute_gradients(input);
      reduced_ = step_.reduce();
    };
    const auto update = [&] {
      step_.update(reduced_);
      step_.publish();
    };
    gradients_ = accelerator_.capture(gradients, nullptr);
    update_ = accelerator_.capture(update, gradients_.get());
  } catch (const std::exception&) {
    comm_.channel().check();
    step_.abandon();
    const std::string text = comm::current_error().what();
    failure = fmt::format("the step cannot be captured in a graph ({:.200})", text.substr(0, text.find('\n')));
  }
  if (dry_run || (comm_.size() == 1 && !capturing.has_collectives())) return agree(failure);
  const std::string anywhere = first_of_all_ranks(comm_.channel(), failure);
  if (anywhere.empty()) return true;
  throw Error(anywhere + ", and the attempt may have left NCCL unusable",
              "run the same command without --graph; it goes on from the last checkpoint", Error::Kind::permanent);
}

void StepGraph::capture(const StepInput& input) {
  step_.optimizer().wait_for_snapshot();
  for (const bool dry_run : {true, false}) {
    if (dry_run && comm_.size() == 1) continue;
    release();
    const std::int64_t before = accelerator_.reserved_bytes();
    inputs_ = clone_of(input.batch);
    if (!try_capture(input, dry_run)) return;
    const auto taken = static_cast<double>(accelerator_.reserved_bytes() - before);
    is_large_ = taken > kLargeShare * static_cast<double>(comm_.gpu().total_bytes);
  }
  is_large_ =
      comm_.channel().gather_and_decide(is_large_, [](const std::vector<Json>& all) { return std::ranges::max(all); });
  device::record_stream(reduced_.totals, device::current_stream(comm_.device()));
}

// The graph was captured one step after the reference, so a number that it took from the host shows as a difference.
void StepGraph::check() {
  const ReferenceStep reference = *std::exchange(reference_, std::nullopt);
  const std::vector<Tensor> state = step_.state();
  const std::vector<Tensor> present = copy_to_host(state);
  copy_from_host(state, reference.before);
  const StepOutcome replayed{replay(reference.input).cpu(), copy_to_host(state)};
  copy_from_host(state, present);
  const std::string difference =
      difference_from(reference, replayed, step_.replica().buckets().size(), setup_.options.deterministic);
  checked_ = agree(difference.empty() ? "" : "a replayed step differs from an eager one in " + difference);
  if (checked_ && comm_.rank() == 0) core::log_notice("steps are replayed from a graph, which matches an eager step");
}

Tensor StepGraph::replay(const StepInput& input) {
  comm_.channel().enter("the replay of a step", false);
  comm_.channel().note_collective();
  step_.prepare(input);
  for (std::size_t index = 0; index < inputs_.size(); ++index) inputs_[index].copy_(input.batch[index]);
  gradients_->replay();
  step_.optimizer().wait_for_snapshot();
  update_->replay();
  return reduced_.totals;
}

void StepGraph::end_epoch() {
  // A callback may change a number that the loss function reads, and only a new capture would see that.
  if (update_ && (is_large_ || !setup_.on_step.empty() || !setup_.on_evaluation.empty())) release();
}

bool StepGraph::agree(const std::string& objection) {
  const std::string first = first_of_all_ranks(comm_.channel(), objection);
  if (first.empty()) return true;
  if (comm_.rank() == 0) core::log_notice(first + "; going on eagerly");
  given_up_ = true;
  reference_.reset();
  release();
  return false;
}

void StepGraph::release() {
  const comm::Channel::Waiting waiting(comm_.channel());
  device::current_stream(comm_.device()).synchronize();
  reduced_ = {};
  update_.reset();
  gradients_.reset();
  inputs_.clear();
  is_large_ = false;
  accelerator_.empty_cache();
}

}  // namespace gputrain::train
