#include "gputrain/train/checkpoint/share_stream.h"

namespace gputrain::train {

using torch::Tensor;

Tensor ShareStream::add(const Tensor& parameter, Tensor values, torch::Dtype dtype) {
  entries_.push_back(
      {ParameterShare::of(parameter), std::move(values), torch::empty({}, dtype).expand(parameter.sizes())});
  return entries_.back().stand_in;
}

std::optional<Tensor> ShareStream::gather(std::size_t wanted) {
  const std::size_t index = channel_.from_rank_zero([&] { return wanted; });
  if (index == entries_.size()) return std::nullopt;
  return entries_[index].share->gather_on_rank_zero(entries_[index].values);
}

Tensor ShareStream::fetch(const Tensor& tensor) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.stand_in.is_same(tensor); });
  return found == entries_.end() ? tensor : gather(found - entries_.begin())->to(tensor.dtype());
}

void ShareStream::close() {
  while (gather(entries_.size())) continue;
}

}  // namespace gputrain::train
