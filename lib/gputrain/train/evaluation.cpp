#include "gputrain/train/evaluation.h"

#include <c10/util/ScopeExit.h>

#include "gputrain/comm/communicator.h"
#include "gputrain/data/loader.h"
#include "gputrain/train/autocast.h"
#include "gputrain/train/logged_values.h"
#include "gputrain/train/shards/sharded_parameters.h"

namespace gputrain::train {

namespace {

// Added up on the host and by name, since a rank without samples does not know the names.
Trainer::Metrics combine(comm::Channel& channel, const std::map<std::string, torch::Tensor>& totals,
                         std::int64_t samples) {
  Json mine = Json::object();
  for (const auto& [name, total] : totals) {
    const torch::Tensor pair = total.cpu();
    // As text, because JSON has no infinity.
    mine[name] = {fmt::format("{}", pair[0].item<double>()), fmt::format("{}", pair[1].item<double>())};
  }
  const Json means =
      channel.gather_and_decide({{"totals", mine}, {"samples", samples}}, [](const std::vector<Json>& all) {
        std::map<std::string, std::array<double, 2>> sums;
        std::int64_t count = 0;
        for (const Json& rank : all) {
          count += rank["samples"].get<std::int64_t>();
          for (const auto& [name, pair] : rank["totals"].items()) {
            for (const int i : {0, 1}) sums[name][i] += std::strtod(pair[i].get<std::string>().c_str(), nullptr);
          }
        }
        Json result = {{"samples", count}};
        for (const auto& [name, pair] : sums)
          result[name] = std::isfinite(pair[0] / pair[1]) ? Json(pair[0] / pair[1]) : Json();
        return result;
      });
  Trainer::Metrics metrics;
  for (const auto& [name, value] : means.items()) metrics[name] = value.is_null() ? NAN : value.get<double>();
  return metrics;
}

}  // namespace

ModelMode::ModelMode(torch::nn::Module& model, bool training) {
  earlier_.emplace_back(&model, model.is_training());
  for (const auto& module : model.modules(false)) earlier_.emplace_back(module.get(), module->is_training());
  // Layers that the user has set apart, such as a frozen backbone, stay so.
  if (!training || !model.is_training()) model.train(training);
}

ModelMode::~ModelMode() {
  for (const auto& [module, training] : earlier_) module->train(training);
}

std::int64_t evaluation_batch_size(const Setup& setup) {
  const TrainerOptions& options = setup.options;
  return options.micro_batch > 0 ? std::min(options.batch_size, options.micro_batch * setup.group.size())
                                 : options.batch_size;
}

std::optional<Trainer::Metrics> evaluate(const Setup& setup, const std::shared_ptr<const Dataset>& dataset,
                                         const std::function<bool()>& go_on) {
  comm::Communicator& ranks = setup.group.communicator();
  const TrainerOptions& options = setup.options;
  if (setup.shards) setup.shards->prepare();
  const auto after_an_error = c10::make_scope_exit([&] {
    if (setup.shards) setup.shards->abandon();
  });
  const Sampler sampler(dataset->size(), {.batch_size = evaluation_batch_size(setup), .shuffle = false});
  Loader loader(dataset, sampler,
                {ranks.rank(), ranks.size(), ranks.device(), options.workers, {}, sampler.batches_left()});
  const ModelMode mode(*setup.model, false);
  const torch::AutoGradMode gradients(options.eval_gradients);
  const LoggedValues::Recording paused(*setup.values, false);
  const Autocast autocast(ranks.device(), setup.precision);
  std::map<std::string, torch::Tensor> totals;
  std::int64_t samples = 0;
  while (loader.position().epoch == 0) {
    ranks.channel().enter("evaluation", true);
    const auto share = std::ssize(sampler.samples(loader.position(), ranks.rank(), ranks.size()));
    const Batch batch = loader.next();
    samples += share;
    if (setup.shards) setup.shards->begin(ShardedParameters::Pass::evaluation);
    for (const auto& [name, value] : share > 0 ? setup.metrics(batch) : std::map<std::string, Loss>{}) {
      if (!totals.contains(name))
        totals[name] = torch::zeros({2}, torch::device(ranks.device()).dtype(torch::kFloat64));
      totals[name][0].add_(value.sum.detach().squeeze());
      totals[name][1].add_(value.weight.detach().squeeze());
    }
    if (setup.shards) setup.shards->finish();
    if (!go_on()) return std::nullopt;
  }
  Trainer::Metrics metrics = combine(ranks.channel(), totals, samples);
  ranks.channel().enter("the program's own code", true);
  return metrics;
}

}  // namespace gputrain::train
