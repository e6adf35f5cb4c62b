#include "gputrain/train/shards/share_exchange.h"

#include <set>
#include <torch/utils.h>

namespace gputrain::train {

namespace {

using torch::Tensor;

constexpr auto kInBackground = comm::Communicator::Mode::background;
// A parameter of this many values is worth a collective of its own, which needs no copy into or out of a message.
constexpr std::int64_t kValuesToGoAlone = std::int64_t{1} << 20U;

struct RankRequest {
  ShareExchange::Numbers now, next, gradients;
  bool is_done = false;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankRequest, now, next, gradients, is_done)

std::int64_t gathered_bytes(const ParameterShare& share) {
  return share.length() * static_cast<std::int64_t>(c10::elementSize(share.working_dtype()));
}

}  // namespace

std::vector<ShareExchange::Numbers> ShareExchange::bundle(
    const Numbers& numbers, const std::function<int(const ParameterShare&)>& kind_of) const {
  std::vector<Numbers> messages;
  std::map<int, Numbers> small;
  for (const std::size_t number : numbers) {
    const ParameterShare& share = *shares_[number];
    const bool goes_alone = share.length() * ranks_.size() >= kValuesToGoAlone;
    (goes_alone ? messages.emplace_back() : small[kind_of(share)]).push_back(number);
  }
  for (auto& [kind, together] : small) messages.push_back(std::move(together));
  return messages;
}

std::vector<ShareExchange::Message> ShareExchange::start_gather(const Numbers& numbers) {
  std::vector<Message> messages;
  for (const Numbers& together : bundle(numbers, [](const ParameterShare&) { return 0; })) {
    std::vector<std::int64_t> sizes;
    for (const std::size_t number : together) sizes.push_back(gathered_bytes(*shares_[number]));
    const Tensor rows = torch::empty({ranks_.size(), std::reduce(sizes.begin(), sizes.end())},
                                     torch::device(ranks_.device()).dtype(torch::kUInt8));
    const Tensor mine = rows[ranks_.rank()];
    const std::vector<Tensor> places = mine.split_with_sizes(sizes);
    for (std::size_t index = 0; index < together.size(); ++index) {
      const ParameterShare& share = *shares_[together[index]];
      places[index].view(share.working_dtype()).copy_(share.values());
    }
    messages.push_back({together, rows, ranks_.all_gather(rows.view(-1), mine, kInBackground)});
  }
  return messages;
}

void ShareExchange::wait_for(const std::vector<Message>& messages) {
  for (const Message& message : messages) ranks_.wait(message.work);
}

void ShareExchange::unpack(const Message& message) {
  if (message.numbers.size() == 1) return shares_[message.numbers[0]]->fill(message.rows);
  std::int64_t offset = 0;
  for (const std::size_t number : message.numbers) {
    ParameterShare& share = *shares_[number];
    const Tensor columns = message.rows.narrow(1, offset, gathered_bytes(share)).view(share.working_dtype());
    share.fill(columns.clone(at::MemoryFormat::Contiguous));
    offset += gathered_bytes(share);
  }
}

void ShareExchange::add_gradient(std::size_t number, Tensor gradient) {
  const torch::NoGradGuard no_grad;
  if (gradient.is_sparse()) gradient = gradient.to_dense();
  Tensor& waiting = gradients_[number];
  waiting = waiting.defined() ? waiting.to(shares_[number]->gradient.dtype()) + gradient : std::move(gradient);
}

Tensor ShareExchange::take_rows_of_gradient(std::size_t number) {
  const ParameterShare& share = *shares_[number];
  const std::int64_t padded = share.length() * ranks_.size();
  const auto entry = gradients_.extract(number);
  if (entry.empty()) return torch::zeros({ranks_.size(), share.length()}, share.gradient.options());
  const Tensor& gradient = entry.mapped();
  // The sum overwrites it, and autograd may hand over a view of memory that it still needs.
  if (gradient.numel() == padded && gradient.dtype() == share.gradient.dtype() && gradient.is_contiguous() &&
      gradient.storage().use_count() == 1)
    return gradient.view({ranks_.size(), -1});
  const Tensor flat = torch::empty({padded}, share.gradient.options());
  flat.narrow(0, 0, gradient.numel()).view(gradient.sizes()).copy_(gradient);
  if (gradient.numel() < padded) flat.slice(0, gradient.numel()).zero_();
  return flat.view({ranks_.size(), -1});
}

void ShareExchange::start_sums(const Numbers& numbers) {
  const auto type_of = [](const ParameterShare& share) { return static_cast<int>(share.gradient.scalar_type()); };
  used_.resize(shares_.size());
  for (const Numbers& together : bundle(numbers, type_of)) {
    std::vector<Tensor> columns;
    for (const std::size_t number : together) {
      columns.push_back(take_rows_of_gradient(number));
      used_[number] = true;
    }
    const Tensor rows = columns.size() == 1 ? columns[0] : torch::cat(columns, 1);
    sums_.push_back({together, rows, ranks_.reduce_scatter(rows[ranks_.rank()], rows.view(-1), kInBackground)});
  }
}

void ShareExchange::complete_sums() {
  for (const Message& message : std::exchange(sums_, {})) {
    ranks_.wait(message.work);
    std::vector<Tensor> places;
    std::vector<std::int64_t> lengths;
    for (const std::size_t number : message.numbers) {
      places.push_back(shares_[number]->gradient);
      lengths.push_back(shares_[number]->length());
    }
    at::_foreach_add_(places, message.rows[ranks_.rank()].split_with_sizes(lengths));
  }
}

// What is summed in which round does not depend on the guesses, so a resumed run adds in the same order.
bool ShareExchange::round(const Numbers& now, const Numbers& next, bool is_done) {
  const torch::NoGradGuard no_grad;
  complete_sums();
  RankRequest mine{.now = arriving_.contains(now) ? Numbers() : now, .next = next, .is_done = is_done};
  if (next == now || arriving_.contains(next)) mine.next.clear();
  for (const auto& [number, gradient] : gradients_) mine.gradients.push_back(number);
  const std::vector<RankRequest> requests = ranks_.channel().gather_and_decide(
      mine, [](const std::vector<Json>& all) { return std::set<Json>(all.begin(), all.end()); });

  const auto drop_unless_wanted = [&](const auto& entry) {
    const bool is_wanted = entry.first == now || entry.first == next;
    if (!is_wanted) wait_for(entry.second);
    return !is_wanted;
  };
  std::set<Numbers> started = {{}};
  std::set<std::size_t> summed;
  std::erase_if(arriving_, drop_unless_wanted);
  for (const auto list : {&RankRequest::now, &RankRequest::next}) {
    for (const RankRequest& request : requests) {
      summed.insert(request.gradients.begin(), request.gradients.end());
      if (!started.insert(request.*list).second) continue;
      wait_for(std::exchange(arriving_[request.*list], start_gather(request.*list)));
      std::erase_if(arriving_, drop_unless_wanted);
    }
  }
  start_sums({summed.begin(), summed.end()});

  if (const auto entry = arriving_.extract(now)) {
    wait_for(entry.mapped());
    for (const Message& message : entry.mapped()) unpack(message);
  }
  return std::ranges::all_of(requests, &RankRequest::is_done);
}

void ShareExchange::gather(const Numbers& now, const Numbers& next) { round(now, next, false); }

std::vector<bool> ShareExchange::finish() {
  const torch::NoGradGuard no_grad;
  while (!round({}, {}, true)) continue;
  complete_sums();
  return std::exchange(used_, {});
}

void ShareExchange::abandon() {
  arriving_.clear();
  gradients_.clear();
  sums_.clear();
  used_.clear();
}

}  // namespace gputrain::train
