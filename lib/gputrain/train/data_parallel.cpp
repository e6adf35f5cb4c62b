#include "gputrain/train/data_parallel.h"

#include <c10/util/ScopeExit.h>

#include "gputrain/core/log.h"
#include "gputrain/kernels/gradient_hook.h"
#include "gputrain/train/ddp/reducer.h"
#include "gputrain/train/own_loop/gradient_use.h"

namespace gputrain {

struct [[gnu::visibility("hidden")]] DataParallel::State {
  /// This rank's gradient of each of a model's slots; undefined where there is none.
  using Gradients = std::vector<torch::Tensor>;

  State(Group& group, std::shared_ptr<torch::nn::Module> model, const DataParallelOptions& options)
      : ranks(group.communicator()),
        storage(ranks),
        replica(group, std::move(model),
                {.bucket_bytes = options.bucket_bytes, .sync_batch_norm = options.sync_batch_norm}, storage),
        reducer(replica, train::Reducer::Mode::all_reduce, options.compress),
        use(replica) {
    for (State* other : wrappers()) {
      other->passed_on.emplace_back(this, Gradients(replica.slots().size()));
      passed_on.emplace_back(other, Gradients(other->replica.slots().size()));
    }
    wrappers().push_back(this);
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    std::erase(wrappers(), this);
    for (State* other : wrappers()) {
      std::erase_if(other->passed_on, [&](const auto& entry) { return entry.first == this; });
      if (other->source == this) other->source = nullptr;
    }
  }

  /// All that live. A process has one Group, and its ranks make them in the same order.
  static std::vector<State*>& wrappers() {
    static std::vector<State*> all;
    return all;
  }

  void warn_once(const std::string& text, const char* remedy) {
    if (!std::exchange(has_warned, true)) core::log_warning(text, remedy);
  }

  std::int64_t arrivals() const {
    std::int64_t sum = 0;
    for (const train::Slot& slot : replica.slots()) sum += kernels::GradientHook::of(slot.parameter)->calls;
    return sum;
  }

  void run_pass(const Loss& loss, bool is_last);
  void hand_out(const std::vector<bool>& used, const State* from);
  void reduce_passed_on(const torch::Tensor& weight);
  void receive(const Gradients& gradients, std::vector<bool> used, const torch::Tensor& weight, const State* from);

  comm::Communicator& ranks;
  train::BucketStorage storage;
  train::Replica replica;
  train::Reducer reducer;
  train::GradientUse use;
  /// For each other wrapper, what this step's losses have left in its model.
  std::vector<std::pair<State*, Gradients>> passed_on;
  /// The wrapper whose `backward` gave the model the gradients that it has.
  const State* source = nullptr;
  bool is_accumulating = false;
  bool has_warned = false;
};

void DataParallel::State::run_pass(const Loss& loss, bool is_last) {
  if (!is_accumulating && source == this && use.is_unused() && ranks.rank() == 0) {
    warn_once(fmt::format("DataParallel::backward replaces gradients that no optimizer has used (those of {}), so the "
                          "earlier loss is lost",
                          replica.slots()[0].name),
              "add the losses and call `backward` once, or call `accumulate` for all but the last; if you mean to drop "
              "the gradients, call `zero_grad`");
  }
  is_accumulating = !is_last;

  // What the other models have in `grad()` is of all ranks, so this rank's share must not be added to it.
  const auto swap_gradients = [&] {
    for (auto& [other, gradients] : passed_on) {
      for (std::size_t i = 0; i < gradients.size(); ++i)
        std::swap(gradients[i], other->replica.slots()[i].parameter.mutable_grad());
    }
  };
  std::vector<std::pair<State*, std::int64_t>> accumulating;
  for (const auto& [other, gradients] : passed_on) {
    if (other->is_accumulating) accumulating.emplace_back(other, other->arrivals());
  }
  swap_gradients();
  const auto swap_back = c10::make_scope_exit(swap_gradients);
  reducer.backward(loss, {}, is_last);
  for (const auto& [other, before] : accumulating) {
    if (other->arrivals() == before) continue;
    other->warn_once(fmt::format("the loss of another DataParallel reaches {} between its `accumulate` and its "
                                 "`backward`, so that gradient is added to its own",
                                 other->replica.slots()[0].name),
                     "give all micro-batches of one loss to the same DataParallel, and finish one model's step before "
                     "you start the next");
  }
}

void DataParallel::State::hand_out(const std::vector<bool>& used, const State* from) {
  const auto& slots = replica.slots();
  for (std::size_t i = 0; i < slots.size(); ++i) {
    // The same memory, but no view as autograd sees it, which `zero_grad` could not detach.
    slots[i].parameter.mutable_grad() = used[i] ? slots[i].gradient.variable_data() : torch::Tensor();
  }
  source = from;
  use.watch(/*thorough=*/!passed_on.empty());  // with other wrappers, results depend on it
}

void DataParallel::State::reduce_passed_on(const torch::Tensor& weight) {
  if (passed_on.empty()) return;
  // A rank without samples cannot know which models the loss reaches. The hosts agree on it, so no GPU waits.
  std::string marks;
  for (const auto& [other, gradients] : passed_on) {
    marks += other->is_accumulating ? '1' : '0';
    for (const torch::Tensor& gradient : gradients) marks += gradient.defined() ? '1' : '0';
  }
  const Json on_any_rank = ranks.channel().gather_and_decide(marks, [&](const std::vector<Json>& all) {
    for (const Json& theirs : all) {
      const auto& text = theirs.get_ref<const std::string&>();
      if (text.size() != marks.size())
        throw InputError("the ranks have different DataParallel objects", "make and destroy each on all ranks");
      std::ranges::transform(marks, text, marks.begin(), [](char one, char other) { return std::max(one, other); });
    }
    return marks;
  });
  auto mark = on_any_rank.get_ref<const std::string&>().begin();
  for (auto& [other, gradients] : passed_on) {
    const bool is_busy = *mark++ == '1';
    std::vector<bool> used;
    while (used.size() < gradients.size()) used.push_back(*mark++ == '1');
    const Gradients own = std::exchange(gradients, Gradients(gradients.size()));
    if (is_busy) continue;
    if (std::ranges::count(used, true) > 0) {
      other->receive(own, used, weight, this);
    } else if (other->source == this) {
      other->hand_out(used, this);  // or the last step's would be applied again
    }
  }
}

void DataParallel::State::receive(const Gradients& gradients, std::vector<bool> used, const torch::Tensor& weight,
                                  const State* from) {
  const auto& slots = replica.slots();
  // As in plain LibTorch, two losses add up until the optimizer has taken its step.
  const bool adds = source != from && use.is_unused();
  if (adds && source == this && ranks.rank() == 0) {
    warn_once(fmt::format("the loss of another DataParallel reaches {}, whose own gradient no optimizer has used yet, "
                          "so the two are added",
                          slots[0].name),
              "call this model's optimizer first; or, if both models are to learn from both losses, add the losses "
              "and call one `backward`");
  }
  Gradients earlier(slots.size());
  for (std::size_t i = 0; adds && i < slots.size(); ++i) {
    if (slots[i].parameter.grad().defined()) earlier[i] = slots[i].parameter.grad().clone();
  }
  for (const train::Bucket& bucket : replica.buckets()) {
    bucket.gradients.zero_();
    for (const std::size_t i : bucket.slots) {
      if (gradients[i].defined()) slots[i].gradient.add_(gradients[i]);
    }
    if (ranks.size() > 1) ranks.all_reduce(bucket.gradients);
    bucket.gradients.div_(weight);
  }
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (!earlier[i].defined()) continue;
    slots[i].gradient.add_(earlier[i]);
    used[i] = true;
  }
  replica.broadcast_buffers();
  hand_out(used, from);
}

DataParallel::DataParallel(Group& group, std::shared_ptr<torch::nn::Module> model, const DataParallelOptions& options)
    : state_(std::make_unique<State>(group, std::move(model), options)) {}

DataParallel::~DataParallel() = default;

void DataParallel::accumulate(const Loss& loss) { state_->run_pass(loss, false); }

torch::Tensor DataParallel::backward(const Loss& loss) {
  state_->run_pass(loss, true);
  const train::StepTotals reduced = state_->reducer.finish();
  const torch::NoGradGuard no_grad;
  const torch::Tensor weight = reduced.weight().where(reduced.weight() > 0, 1);
  for (const train::Bucket& bucket : state_->replica.buckets()) bucket.gradients.div_(weight);
  state_->hand_out(reduced.used, state_.get());
  state_->reduce_passed_on(weight);
  return (reduced.loss_sum() / weight).to(torch::kFloat32);
}

}  // namespace gputrain
