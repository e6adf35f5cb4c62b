#include "gputrain/train/run.h"

#include "gputrain/train/own_loop/loop.h"

namespace gputrain {

namespace {

// While the loop still lives: it records the failure, and then finishes any save that is under way.
template <typename Work>
auto or_fail_all_ranks(Group& group, const Work& work) {
  try {
    return work();
  } catch (...) {
    throw group.communicator().fail();
  }
}

}  // namespace

struct [[gnu::visibility("hidden")]] Run::State {
  Group& group;
  std::optional<train::Loop> loop;
};

Run::Run(Group& group, std::vector<Object> objects, const RunOptions& options) : state_(new State{group}) {
  or_fail_all_ranks(group, [&] { state_->loop.emplace(group, std::move(objects), options).resume(); });
}

Run::~Run() = default;

bool Run::next_step() {
  return or_fail_all_ranks(state_->group, [&] { return state_->loop->next_step(); });
}

std::int64_t Run::step() const { return state_->loop->step(); }

void Run::log(const std::string& name, double value) {
  if (state_->group.rank() == 0) or_fail_all_ranks(state_->group, [&] { state_->loop->log(name, value); });
}

void Run::log(const std::string& name, const torch::Tensor& value) {
  if (state_->group.rank() != 0) return;
  if (!value.defined() || value.numel() != 1)
    throw InputError("the metric '" + name + "' is not a single number", "log its mean, or each element by itself");
  log(name, value.item<double>());
}

int Run::finish() {
  return or_fail_all_ranks(state_->group, [&] { return state_->loop->finish(); });
}

std::filesystem::path Run::directory() const { return state_->loop->directory(); }

}  // namespace gputrain
