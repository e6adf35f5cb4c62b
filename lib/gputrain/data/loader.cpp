#include "gputrain/data/loader.h"

#include <ATen/Parallel.h>
#include <condition_variable>
#include <deque>
#include <dlfcn.h>
#include <future>
#include <mutex>
#include <thread>

#include "gputrain/core/error.h"
#include "gputrain/data/compact_dataset.h"
#include "gputrain/device/streams.h"

namespace gputrain {

namespace {

// Otherwise each worker's tensor operations would start a whole team of OpenMP threads. LibTorch's own
// setting is for the whole process.
void use_one_thread() {
  at::internal::lazy_init_num_threads();
  if (const auto set = reinterpret_cast<void (*)(int)>(::dlsym(RTLD_DEFAULT, "omp_set_num_threads"))) set(1);
}

}  // namespace

struct [[gnu::visibility("hidden")]] Loader::State {
  struct Loaded {
    Batch batch;
    std::optional<c10::Event> copied;
  };
  data::Transfer transfer;
  Sampler sampler;
  LoaderOptions options;
  Position consumed = options.start;
  Position ordered = options.start;
  std::int64_t orders_left = options.batches;
  std::optional<c10::Stream> copy_stream;

  std::deque<std::future<Loaded>> coming;
  std::mutex mutex;
  std::condition_variable_any has_work;
  std::deque<std::packaged_task<Loaded()>> work;
  std::vector<std::jthread> threads;

  Loaded load(Position at) const {
    std::vector<Sample> samples = sampler.samples(at, options.rank, options.world_size);
    const auto rows = std::ssize(samples);
    if (samples.empty()) samples.emplace_back();  // for the shapes
    Loaded loaded{transfer.dataset->load(samples)};
    const auto fits = [&](const torch::Tensor& tensor) {
      if (transfer.dataset->is_ragged()) return tensor.defined();
      return tensor.defined() && tensor.dim() > 0 && tensor.size(0) == std::ssize(samples);
    };
    if (loaded.batch.empty() || !std::ranges::all_of(loaded.batch, fits)) {
      throw InputError("the dataset's `load` gave a tensor without one row for each sample",
                       "put the samples along the first dimension, or for packed tokens and graphs let the dataset's "
                       "`is_ragged` return true");
    }
    const c10::OptionalStreamGuard on_copy_stream(copy_stream);
    for (torch::Tensor& tensor : loaded.batch) {
      if (rows == 0) tensor = torch::atleast_1d(tensor).narrow(0, 0, 0);
      if (copy_stream) tensor = device::pinned_copy(tensor).to(options.device, /*non_blocking=*/true);
    }
    if (copy_stream) loaded.copied = device::record_event(*copy_stream);
    return loaded;
  }

  void order_next() {
    if (orders_left-- <= 0) return;
    std::packaged_task<Loaded()> task([this, at = ordered] { return load(at); });
    ordered = sampler.after(ordered);
    coming.push_back(task.get_future());
    const std::scoped_lock lock(mutex);
    work.push_back(std::move(task));
    has_work.notify_one();
  }

  void serve(const std::stop_token& stop) {
    use_one_thread();
    std::unique_lock lock(mutex);
    while (has_work.wait(lock, stop, [&] { return !work.empty(); }) && !stop.stop_requested()) {
      auto task = std::move(work.front());
      work.pop_front();
      lock.unlock();
      task();
      lock.lock();
    }
  }
};

Loader::Loader(std::shared_ptr<const Dataset> dataset, const Sampler& sampler, const LoaderOptions& options)
    : state_(new State{data::plan_transfer(std::move(dataset), options.device), sampler, options}) {
  constexpr int kMaxWorkers = 12;
  // On a GPU the rank's CPUs are there for loading. On the CPU they are there for training.
  const int cpus = at::get_num_threads();
  const int workers =
      options.workers > 0 ? options.workers : std::clamp(options.device.is_cpu() ? cpus / 4 : cpus, 1, kMaxWorkers);
  const bool stays_on_host = dynamic_cast<const data::HostDataset*>(state_->transfer.dataset.get()) != nullptr;
  if (!options.device.is_cpu() && !stays_on_host)
    state_->copy_stream = device::side_stream(options.device, device::SideStream::upload);
  for (int i = 0; i < workers; ++i)
    state_->threads.emplace_back([state = state_.get()](const std::stop_token& stop) { state->serve(stop); });
  for (int i = 0; i < workers + 1; ++i) state_->order_next();
}

Loader::~Loader() {
  for (std::jthread& thread : state_->threads) thread.request_stop();
}

Position Loader::position() const { return state_->consumed; }

Batch Loader::next() {
  if (state_->coming.empty())
    throw InputError("the loader has given all the batches that it was asked for", "raise LoaderOptions::batches");
  auto first = std::move(state_->coming.front());
  state_->coming.pop_front();
  State::Loaded loaded = first.get();
  // Waking a worker costs as much as loading a small batch, so those are ordered several at a time.
  constexpr std::int64_t kBurstBytes = 1 << 20;
  std::int64_t bytes = 1;
  for (const torch::Tensor& tensor : loaded.batch) bytes += tensor.numel() * tensor.element_size();
  if (state_->coming.size() <= state_->threads.size()) {
    for (auto burst = std::clamp<std::int64_t>(kBurstBytes / bytes, 1, 8); burst > 0; --burst) state_->order_next();
  }
  state_->consumed = state_->sampler.after(state_->consumed);
  if (loaded.copied) {
    const c10::Stream stream = device::current_stream(state_->options.device);
    loaded.copied->block(stream);
    for (const torch::Tensor& tensor : loaded.batch) device::record_stream(tensor, stream);
  }
  return state_->transfer.expand ? state_->transfer.expand(loaded.batch) : std::move(loaded.batch);
}

}  // namespace gputrain
