#include "gputrain/train/shards/sharded_parameters.h"

#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <unordered_set>

#include "gputrain/train/ddp/agreement.h"
#include "gputrain/train/ddp/replica.h"

namespace gputrain::train {

namespace {

using torch::Tensor;
using torch::autograd::Node;
using torch::autograd::variable_list;

// An embedding is often the largest block, and its backward pass does not read it.
bool reads_no_parameter(const Node& node) {
  const std::string name = node.name();
  return name == "EmbeddingBackward0" || name == "ToCopyBackward0";
}

}  // namespace

/// Keeps a block's parameters there while one of its nodes runs.
class ShardedParameters::NodeHook : public torch::autograd::FunctionPreHook, public torch::autograd::FunctionPostHook {
 public:
  NodeHook(std::weak_ptr<ShardedParameters> runner, std::shared_ptr<const Numbers> numbers)
      : runner_(std::move(runner)), numbers_(std::move(numbers)) {}

  static bool is_on(const Node& node) {
    return std::ranges::any_of(node.pre_hooks(), [](const auto& hook) { return dynamic_cast<NodeHook*>(hook.get()); });
  }

  variable_list operator()(const variable_list& gradients) override {
    if (torch::GradMode::is_enabled()) {
      throw InputError("a backward pass with create_graph cannot go through sharded parameters",
                       "switch shard_parameters off; shard_optimizer and recompute save memory too");
    }
    runner()->enter(*numbers_);
    return gradients;
  }

  variable_list operator()(const variable_list& results, const variable_list& /*gradients*/) override {
    runner()->leave(*numbers_);
    return results;
  }

 private:
  std::shared_ptr<ShardedParameters> runner() const {
    auto runner = runner_.lock();
    if (runner && runner->pass_) return runner;
    throw InputError("a backward pass goes through sharded parameters after their step has ended",
                     "detach what you keep of the model's results");
  }

  std::weak_ptr<ShardedParameters> runner_;
  std::shared_ptr<const Numbers> numbers_;
};

ShardedParameters::ShardedParameters(const Setup& setup)
    : setup_(setup), ranks_(setup.group.communicator()), exchange_(ranks_, shares_) {
  adopt_parameters();
}

void ShardedParameters::adopt_parameters() {
  // Autocast's own copies of these would stay alive until the backward pass.
  const auto halves =
      setup_.precision == torch::kFloat32 ? std::set<const void*>() : half_precision_parameters(*setup_.model);
  parameters_.clear();
  shares_.clear();
  std::set<const void*> seen;
  for (const auto& item : setup_.model->named_parameters()) {
    if (!item->defined() || !seen.insert(item->unsafeGetTensorImpl()).second) continue;
    ParameterShare& share = ParameterShare::make(item.key(), *item, ranks_);
    share.set_working_dtype(*item, halves.contains(item->unsafeGetTensorImpl()) ? setup_.precision : share.own_dtype());
    shares_.push_back(&share);
    parameters_.push_back(*item);
  }
  users_.assign(shares_.size(), 0);
  earlier_.clear();
  setup_.model->to(ranks_.device());
}

void ShardedParameters::prepare() {
  if (pass_) throw InputError("a sharded model is evaluated inside its own loss function", "do that in a callback");
  const torch::NoGradGuard no_grad;
  const auto has_changed = [](const Tensor& parameter) {
    return parameter.defined() && !ParameterShare::of(parameter);
  };
  if (std::ranges::any_of(setup_.model->parameters(), has_changed)) adopt_parameters();
  std::vector<std::string> lines = describe_model(*setup_.model);
  for (const ParameterShare* share : shares_)
    lines.push_back(share->name() + (share->awaits_first_values() ? " as it was made" : " loaded"));
  require_agreement(ranks_.channel(), lines, "the model");
  for (ParameterShare* share : shares_) {
    if (share->awaits_first_values()) share->take_first_values();
  }
}

void ShardedParameters::begin(Pass pass) {
  end_pass();
  pass_ = pass;
  for (std::size_t number = 0; number < shares_.size(); ++number) {
    shares_[number]->runner = this;
    shares_[number]->number = number;
  }
}

void ShardedParameters::end_pass() {
  if (!gathered_.empty()) earlier_[*pass_] = std::exchange(gathered_, {});
  blocks_.clear();
  std::ranges::fill(users_, 0);
  free_unused();
}

void ShardedParameters::finish() {
  if (!pass_) begin(Pass::training);  // a rank without samples
  end_pass();
  used_ = exchange_.finish();
  abandon();
}

void ShardedParameters::abandon() {
  if (!pass_) return;
  end_pass();
  exchange_.abandon();
  pass_.reset();
  for (ParameterShare* share : shares_) share->runner = nullptr;
}

void ShardedParameters::free_unused() {
  for (std::size_t number = 0; number < shares_.size(); ++number) {
    if (users_[number] > 0 || !shares_[number]->is_filled()) continue;
    shares_[number]->show(parameters_[number], false);
    shares_[number]->free();
  }
}

// A block's parameters stay until others are needed, since the backward pass comes to them node by node.
void ShardedParameters::enter(const Numbers& numbers) {
  const std::scoped_lock lock(mutex_);
  Numbers missing;
  for (const std::size_t number : numbers) {
    ++users_[number];
    if (!shares_[number]->is_filled()) missing.push_back(number);
  }
  if (!missing.empty()) {
    free_unused();
    const std::vector<Numbers>& earlier = earlier_[*pass_];
    const std::size_t place = gathered_.size();
    const bool goes_as_before = place + 1 < earlier.size() && earlier[place] == missing;
    exchange_.gather(missing, goes_as_before ? earlier[place + 1] : Numbers());
    gathered_.push_back(std::move(missing));
  }
  for (const std::size_t number : numbers) shares_[number]->show(parameters_[number], true);
}

void ShardedParameters::leave(const Numbers& numbers) {
  const std::scoped_lock lock(mutex_);
  for (const std::size_t number : numbers) --users_[number];
}

// A block inside another may use the outer one's parameters too.
ShardedParameters::Numbers ShardedParameters::numbers_of(const std::vector<Tensor>& parameters) const {
  std::set<std::size_t> numbers;
  for (const Tensor& parameter : parameters) {
    const ParameterShare* share = ParameterShare::of(parameter);
    if (share == nullptr) continue;
    if (share->runner != this)
      throw InputError(share->name() + " is sharded by another Trainer", "make both models parts of one module");
    numbers.insert(share->number);
  }
  for (std::size_t number = 0; number < users_.size(); ++number) {
    if (users_[number] > 0) numbers.insert(number);
  }
  return {numbers.begin(), numbers.end()};
}

Tensor ShardedParameters::run_block(const std::vector<Tensor>& parameters, const std::function<Tensor()>& forward) {
  Block block{std::make_shared<const Numbers>(numbers_of(parameters))};
  std::vector<std::int64_t> versions;
  for (const std::size_t number : *block.numbers) versions.push_back(parameters_[number]._version());
  enter(*block.numbers);
  // Autocast would keep its copy of every block's weights.
  const bool caching = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(false);
  const auto hide = c10::make_scope_exit([&, numbers = block.numbers] {
    at::autocast::set_autocast_cache_enabled(caching);
    leave(*numbers);
    for (const std::size_t number : *numbers) shares_[number]->show(parameters_[number], users_[number] > 0);
  });
  block.first_node = at::sequence_number::peek();
  Tensor result = forward();
  block.end_node = at::sequence_number::peek();

  for (std::size_t index = 0; index < versions.size(); ++index) {
    const std::size_t number = (*block.numbers)[index];
    const std::string& name = shares_[number]->name();
    if (parameters_[number]._version() != versions[index])
      throw InputError("a block has changed " + name + ", which is sharded, so the change would be lost",
                       "leave the parameters to the optimizer; an Embedding must have no max_norm");
    if (result.defined() && result.has_storage() && result.is_alias_of(parameters_[number]))
      throw InputError("a block's result is a view of " + name + ", which is sharded", "return its clone()");
  }
  hook_nodes(result, {&block, 1});
  blocks_.push_back(std::move(block));
  return result;
}

void ShardedParameters::before_backward(const Tensor& loss) { hook_nodes(loss, blocks_); }

void ShardedParameters::hook_nodes(const Tensor& root, std::span<const Block> blocks) {
  if (!root.defined() || !root.grad_fn() || blocks.empty()) return;
  const std::uint64_t earliest = std::ranges::min(blocks, {}, &Block::first_node).first_node;
  std::vector<Node*> open = {root.grad_fn().get()};
  std::unordered_set<Node*> seen = {nullptr};
  while (!open.empty()) {
    Node* node = open.back();
    open.pop_back();
    if (!seen.insert(node).second || node->sequence_nr() < earliest) continue;
    for (const auto& edge : node->next_edges()) open.push_back(edge.function.get());
    if (NodeHook::is_on(*node) || reads_no_parameter(*node)) continue;
    const auto maker = std::ranges::find_if(blocks, [&](const Block& block) {
      return block.first_node <= node->sequence_nr() && node->sequence_nr() < block.end_node;
    });
    if (maker == blocks.end()) continue;
    node->add_pre_hook(std::make_unique<NodeHook>(weak_from_this(), maker->numbers));
    node->add_post_hook(std::make_unique<NodeHook>(weak_from_this(), maker->numbers));
  }
}

void ShardedParameters::take_gradient(std::size_t number, Tensor gradient) {
  const std::scoped_lock lock(mutex_);
  if (pass_ == Pass::training && shares_[number]->gradient.defined())
    exchange_.add_gradient(number, std::move(gradient));
}

}  // namespace gputrain::train
