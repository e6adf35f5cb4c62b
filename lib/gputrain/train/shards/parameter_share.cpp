#include "gputrain/train/shards/parameter_share.h"

#include <torch/csrc/autograd/variable.h>

#include "gputrain/models/tensor_file.h"
#include "gputrain/train/shards/sharded_parameters.h"

namespace gputrain::train {

namespace {

using torch::Tensor;

// Elements. Shares of any types can then lie behind each other in one message.
constexpr std::int64_t kShareMultiple = 8;
// What a load or a save moves through the GPU at once.
constexpr std::int64_t kValuesAtOnce = std::int64_t{1} << 22U;

std::int64_t share_length(std::int64_t count, std::int64_t ranks) {
  const std::int64_t unit = kShareMultiple * ranks;
  return std::max<std::int64_t>((count + unit - 1) / unit, 1) * kShareMultiple;
}

Tensor without_memory(c10::IntArrayRef shape, const torch::TensorOptions& options) {
  Tensor tensor = torch::empty({0}, options);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

}  // namespace

ParameterShare* ParameterShare::of(const Tensor& parameter) {
  return dynamic_cast<ParameterShare*>(ParameterShard::of(parameter));
}

ParameterShare& ParameterShare::make(const std::string& name, const Tensor& parameter, comm::Communicator& ranks) {
  if (of(parameter) != nullptr) return *of(parameter);
  if (torch::autograd::impl::get_autograd_meta(parameter) != nullptr &&
      torch::autograd::impl::post_acc_grad_hooks(parameter))
    throw InputError(name + " is being trained by another DataParallel or Trainer", "wrap a model once");
  torch::autograd::impl::set_post_acc_grad_hooks(parameter, std::make_unique<ParameterShare>(name, parameter, ranks));
  return *of(parameter);
}

ParameterShare::ParameterShare(std::string name, const Tensor& parameter, comm::Communicator& ranks)
    : name_(std::move(name)),
      ranks_(ranks),
      shape_(parameter.sizes().vec()),
      count_(parameter.numel()),
      length_(share_length(count_, ranks.size())),
      own_dtype_(parameter.scalar_type()),
      values_(torch::zeros({length_}, torch::device(ranks.device()).dtype(own_dtype_))),
      first_values_(ranks.rank() == 0 ? parameter.variable_data() : Tensor()) {
  parameter.mutable_grad().reset();
  set_working_dtype(parameter, own_dtype_);
}

void ParameterShare::set_working_dtype(const Tensor& parameter, torch::Dtype dtype) {
  if (present_.defined() && dtype == working_dtype()) return;
  present_ = without_memory(shape_, values_.options().dtype(dtype));
  absent_ = without_memory(shape_, present_.options());
  // It claims its size, so that it is the reading of a view that fails, with this message.
  absent_.storage().set_nbytes(absent_.nbytes());
  absent_.storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      name_ +
      " is sharded, and has no values here. Use it only inside a gputrain::with_parameters that lists it. "
      "The whole weights are in the run's model.safetensors");
  parameter.set_data(absent_);
}

Tensor ParameterShare::own_range(const Tensor& whole) const {
  return whole.reshape(-1).slice(0, ranks_.rank() * length_, (ranks_.rank() + 1) * length_);
}

void ParameterShare::take_first_values() { scatter(*std::exchange(first_values_, std::nullopt), values_); }

void ParameterShare::assign(const Tensor& value) {
  const Tensor mine = own_range(value.expand(shape_));
  values_.narrow(0, 0, mine.numel()).copy_(mine.to(own_dtype_));
  first_values_.reset();
}

// Only rank 0 need see the run directory, so the others cannot read their ranges themselves.
void ParameterShare::scatter(const Tensor& whole, const Tensor& share) const {
  const Tensor flat = whole.defined() ? whole.reshape(-1) : whole;
  const std::int64_t mine = ranks_.rank() * length_;
  for (std::int64_t begin = 0; begin < count_; begin += kValuesAtOnce) {
    const std::int64_t end = std::min(begin + kValuesAtOnce, count_);
    const Tensor piece = torch::zeros({end - begin}, share.options());
    if (flat.defined()) piece.copy_(flat.slice(0, begin, end));
    ranks_.broadcast(piece.view(torch::kUInt8));
    const std::int64_t from = std::max(begin, mine), to = std::min(end, mine + length_);
    if (from < to) share.slice(0, from - mine, to - mine).copy_(piece.slice(0, from - begin, to - begin));
  }
  if (whole.defined()) models::forget_pages(whole);
}

Tensor ParameterShare::gather_on_rank_zero(const Tensor& share) const {
  const Tensor whole = ranks_.rank() == 0 ? torch::empty({ranks_.size(), length_}, share.dtype()) : Tensor();
  const std::int64_t most = kValuesAtOnce / ranks_.size();
  for (std::int64_t begin = 0; begin < length_; begin += most) {
    const Tensor part = share.slice(0, begin, begin + most);
    const Tensor all = torch::empty({ranks_.size(), part.numel()}, share.options());
    ranks_.all_gather(all.view(-1).view(torch::kUInt8), part.view(torch::kUInt8));
    const comm::Channel::Waiting waiting(ranks_.channel());
    if (whole.defined()) whole.narrow(1, begin, part.numel()).copy_(all.cpu());
  }
  return whole.defined() ? whole.view(-1).narrow(0, 0, count_).view(shape_) : whole;
}

Tensor ParameterShare::sample(std::int64_t stride) const {
  const std::int64_t mine = ranks_.rank() * length_, first = (mine + stride - 1) / stride;
  const Tensor all = torch::zeros({(count_ + stride - 1) / stride}, values_.options().dtype(own_dtype_));
  const Tensor own = values_.slice(0, first * stride - mine, std::max<std::int64_t>(count_ - mine, 0), stride);
  all.slice(0, first, first + own.numel()).copy_(own);
  // Each byte is zero on all ranks but one.
  if (count_ > 0) ranks_.all_reduce(all.view(torch::kUInt8));
  return all.cpu();
}

bool ParameterShare::matches(const Tensor& whole) const {
  if (whole.sizes() != c10::IntArrayRef(shape_)) return false;
  const Tensor theirs = own_range(whole);
  const bool is_equal = values_.narrow(0, 0, theirs.numel()).to(theirs.options()).equal(theirs);
  models::forget_pages(whole);
  return is_equal;
}

void ParameterShare::fill(const Tensor& whole) {
  present_.storage().set_nbytes(whole.storage().nbytes());
  present_.storage().set_data_ptr_noswap(whole.storage().set_data_ptr({nullptr, whole.device()}));
  whole.storage().set_nbytes(0);
}

void ParameterShare::free() {
  present_.storage().set_data_ptr_noswap({nullptr, present_.device()});
  present_.storage().set_nbytes(0);
}

void ParameterShare::show(const Tensor& parameter, bool shown) {
  if (std::exchange(is_shown_, shown) != shown) parameter.set_data(shown ? present_ : absent_);
}

Tensor ParameterShare::run_block(const std::vector<Tensor>& parameters, const std::function<Tensor()>& forward) {
  if (runner != nullptr) return runner->run_block(parameters, forward);
  throw InputError(name_ + " is sharded, so the model runs only in the Trainer's loss and metrics functions",
                   "use Trainer::evaluate, or load the run's model.safetensors into a model that is not sharded");
}

void ParameterShare::operator()(const torch::autograd::Variable& parameter) {
  Tensor whole = std::exchange(parameter.mutable_grad(), {});
  if (runner != nullptr && whole.defined()) runner->take_gradient(number, std::move(whole));
}

}  // namespace gputrain::train
