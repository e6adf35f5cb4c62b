#include "gputrain/train/ddp/reducer.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "gputrain/kernels/gradient_hook.h"
#include "gputrain/train/shards/sharded_parameters.h"

namespace gputrain::train {

namespace {

using torch::Tensor;
using When = comm::Communicator::Mode;

}  // namespace

Reducer::Reducer(Replica& replica, Mode mode, bool compress)
    : replica_(replica),
      comm_(replica.communicator()),
      mode_(comm_.size() == 1 && mode != Mode::by_block ? Mode::none : mode),
      queues_(replica.buckets().size()) {
  for (const Bucket& bucket : replica.buckets()) {
    const bool compresses = compress && sums_buckets() && bucket.gradients.scalar_type() == torch::kFloat32;
    compressed_.push_back(compresses ? torch::empty_like(bucket.gradients, torch::kBFloat16) : Tensor());
  }
  const auto& slots = replica.slots();
  fresh_totals_ =
      torch::ones({StepTotals::kUsers + std::ssize(slots)}, torch::device(comm_.device()).dtype(torch::kFloat64));
  fresh_totals_.narrow(0, 0, StepTotals::kUsers).zero_();
  if (mode_ == Mode::by_block) return;
  for (const Slot& slot : slots) {
    if (torch::autograd::impl::post_acc_grad_hooks(slot.parameter))
      throw InputError(slot.name + " is being trained by another DataParallel or Trainer", "wrap a model once");
  }
  for (std::size_t index = 0; index < slots.size(); ++index) {
    torch::autograd::impl::set_post_acc_grad_hooks(
        slots[index].parameter, std::make_unique<kernels::GradientHook>([this, index] { take_gradient(index); }));
  }
}

Reducer::~Reducer() {
  if (mode_ == Mode::by_block) return;
  for (const Slot& slot : replica_.slots()) torch::autograd::impl::set_post_acc_grad_hooks(slot.parameter, nullptr);
}

void Reducer::begin() {
  if (std::ranges::any_of(replica_.frozen(), &Tensor::requires_grad)) {
    throw InputError("a parameter was unfrozen after the model was wrapped, so the ranks would drift apart",
                     "make a new DataParallel after unfreezing it");
  }
  for (const Slot& slot : replica_.slots()) slot.parameter.mutable_grad().reset();
  filled_.assign(replica_.slots().size(), false);
  arrived_ = filled_;
  awaited_.clear();
  for (const Bucket& bucket : replica_.buckets()) awaited_.push_back(bucket.slots.size());
  started_ = 0;
  if (mode_ == Mode::by_block) {
    for (const Bucket& bucket : replica_.buckets()) bucket.gradients.zero_();
  }
  totals_ = fresh_totals_.clone();
  in_step_ = true;
}

void Reducer::backward(const Loss& loss, const Tensor& scale, bool is_last) {
  if (!in_step_) begin();
  if (!loss.sum.defined()) return;
  if (loss.sum.numel() != 1 || !loss.weight.defined() || loss.weight.numel() != 1) {
    throw InputError("a Loss takes one sum and one weight",
                     "sum the loss over the samples, with reduction(torch::kSum)");
  }
  const Tensor sum = loss.sum.dim() == 0 ? loss.sum : loss.sum.squeeze();
  totals_[StepTotals::kLossSum].add_(sum.detach());
  totals_[StepTotals::kWeight].add_(loss.weight.detach().squeeze());
  const auto offer_views = [&](bool on) {
    for (std::size_t index = 0; comm_.device().is_cpu() && index < filled_.size(); ++index) {
      const Slot& slot = replica_.slots()[index];
      const bool is_free = on && !filled_[index] && slot.gradient.scalar_type() == torch::kBFloat16;
      if (auto* hook = kernels::GradientHook::of(slot.parameter)) hook->view = is_free ? slot.gradient : Tensor();
    }
  };
  offer_views(true);
  const auto withdraw = c10::make_scope_exit([&] { offer_views(false); });
  sending_ = is_last && sums_buckets();
  if (mode_ == Mode::by_block) replica_.shards()->before_backward(sum);
  if (sum.requires_grad()) (scale.defined() ? sum * scale : sum).backward();
  sending_ = false;
  for (GradientQueue& queue : queues_) queue.flush();
}

void Reducer::abandon() {
  in_step_ = sending_ = false;
  queues_.assign(queues_.size(), {});
  sums_.clear();
}

// On a GPU, autograd calls this on its own thread, with the stream of the forward pass.
void Reducer::take_gradient(std::size_t index) {
  const std::scoped_lock lock(mutex_);
  const Slot& slot = replica_.slots()[index];
  if (!in_step_ || !slot.parameter.grad().defined()) return;
  if (slot.bucket < started_) {
    throw InputError(slot.name + " got a second gradient, after its first was sent",
                     "for activation checkpointing use gputrain::recompute, not a nested backward()");
  }
  const torch::NoGradGuard no_grad;
  const Tensor gradient = std::exchange(slot.parameter.mutable_grad(), {});
  GradientQueue& queue = queues_[slot.bucket];
  if (gradient.is_cpu()) store_gradient(slot.gradient, gradient, filled_[index]);
  if (!gradient.is_cpu()) queue.push(slot.gradient, gradient, filled_[index]);
  if (queue.size() == replica_.buckets()[slot.bucket].slots.size()) queue.flush();
  filled_[index] = true;

  if (!sending_ || arrived_[index]) return;
  arrived_[index] = true;
  --awaited_[slot.bucket];
  // In one fixed order, whatever order this rank's gradients come in.
  while (started_ < awaited_.size() && awaited_[started_] == 0) start_sum(When::background);
}

void Reducer::start_sum(When when) {
  const std::size_t index = started_++;
  queues_[index].flush();
  Tensor flat = replica_.buckets()[index].gradients;
  if (compressed_[index].defined()) flat = compressed_[index].copy_(flat);
  sums_.push_back(mode_ == Mode::all_reduce
                      ? comm_.all_reduce(flat, when)
                      : comm_.reduce_scatter(flat.view({comm_.size(), -1})[comm_.rank()], flat, when));
}

StepTotals Reducer::finish() {
  const torch::NoGradGuard no_grad;
  const auto& slots = replica_.slots();
  if (mode_ == Mode::by_block) {
    replica_.shards()->finish();
    for (std::size_t index = 0; index < slots.size(); ++index)
      filled_[index] = replica_.shards()->was_used(slots[index].parameter);
  }
  for (std::size_t index = 0; index < slots.size(); ++index) {
    if (filled_[index]) continue;
    slots[index].gradient.zero_();
    totals_[StepTotals::kUsers + static_cast<std::int64_t>(index)].zero_();
  }
  while (sums_buckets() && started_ < replica_.buckets().size()) start_sum(When::background);
  if (comm_.size() > 1) comm_.all_reduce(totals_);
  for (const auto& sum : std::exchange(sums_, {})) comm_.wait(sum);
  for (std::size_t index = 0; index < compressed_.size(); ++index) {
    if (compressed_[index].defined()) replica_.buckets()[index].gradients.copy_(compressed_[index]);
  }
  replica_.broadcast_buffers();
  in_step_ = false;

  StepTotals reduced{totals_, filled_};
  // Only a rank that left a parameter unused has to ask, which on a GPU makes the host wait.
  if (comm_.size() > 1 && mode_ != Mode::by_block && std::ranges::count(filled_, false) > 0) {
    const comm::Channel::Waiting waiting(comm_.channel());
    const Tensor users = totals_.cpu();
    for (std::size_t index = 0; index < slots.size(); ++index)
      reduced.used[index] = users.const_data_ptr<double>()[StepTotals::kUsers + index] > 0;
  }
  return reduced;
}

}  // namespace gputrain::train
