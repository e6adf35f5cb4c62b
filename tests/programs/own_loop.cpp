// A loop with every kind of object that a Run saves. The arguments are NAME=VALUE:
//   steps, save, seconds   the RunOptions
//   stop, kill, hang, busy, nan, leave   the step in which that happens
//   noise=own              each rank has a seed of its own; otherwise all draw the same batches
//   plain=1                only what gives the same result on any number of ranks
//   mistake=NAME           see below
#include <csignal>
#include <thread>

#include "gputrain/gputrain.h"
#include "words.h"

namespace {

namespace optim = torch::optim;
using torch::Tensor;

struct OwnOptimizer : optim::Optimizer {
  explicit OwnOptimizer(std::vector<Tensor> weights)
      : Optimizer(std::move(weights), std::make_unique<optim::SGDOptions>(0.1)) {}
  Tensor step(LossClosure /*closure*/) override { return {}; }
};

void interrupt(const Words& words, std::int64_t step) {
  if (step == words.count("stop", 0)) std::raise(SIGUSR1);
  if (step == words.count("kill", 0)) std::raise(SIGKILL);
  if (step == words.count("hang", 0)) std::this_thread::sleep_for(std::chrono::hours(1));
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(step == words.count("busy", 0) ? 2 : 0);
  while (std::chrono::steady_clock::now() < end) continue;
}

int train(gputrain::Group& group, const Words& words) {
  const std::string mistake = words.text("mistake");
  const bool is_plain = words.count("plain", 0) != 0;
  torch::manual_seed(words.text("noise") == "own" ? group.rank() : 0);
  const std::int64_t width = words.count("width", 3);
  torch::nn::Sequential model(torch::nn::Linear(4, width), torch::nn::Tanh(), torch::nn::Linear(width, 3),
                              torch::nn::Linear(3, 3), torch::nn::Tanh(), torch::nn::Linear(3, 3),
                              torch::nn::Linear(3, 1));
  torch::nn::BatchNorm1d norm(4);
  model->to(torch::kFloat64);
  norm->to(group.device());
  gputrain::DataParallel parallel(group, model.ptr());
  for (const Tensor& weight : norm->parameters()) weight.set_requires_grad(false);

  optim::Adam adam(model[0]->parameters(), optim::AdamOptions(words.number("lr", 0.02)).amsgrad(true));
  optim::AdamW adamw(model[2]->parameters(), 0.01);
  optim::SGD sgd(model[3]->parameters(), optim::SGDOptions(0.01).momentum(0.9));
  optim::RMSprop rmsprop(model[5]->parameters(), optim::RMSpropOptions(0.002).momentum(0.5).centered(true));
  optim::Adagrad adagrad(model[6]->parameters(), optim::AdagradOptions(0.05).lr_decay(0.01));
  optim::StepLR schedule(adam, 7, 0.5);
  Tensor point = torch::full({2}, -1.5, torch::device(group.device()).dtype(torch::kFloat64)).requires_grad_();
  optim::LBFGS lbfgs({point}, optim::LBFGSOptions(0.02).max_iter(1).history_size(3));
  OwnOptimizer own(model->parameters());
  Tensor recent = torch::zeros({0}, torch::device(group.device()).dtype(torch::kFloat64));
  double total = 0;
  std::int64_t count = 0;
  std::string letters;

  std::vector<gputrain::Run::Object> objects = {
      {"norm", norm},
      {"adam", adam},
      {"adamw", adamw},
      {"sgd", sgd},
      {"rmsprop", rmsprop},
      {"adagrad", adagrad},
      {"lbfgs", lbfgs},
      {"schedule", schedule},
      {"point", point},
      {"recent", recent},
      {"total", total},
      {"count", count},
      {"letters", [&] { return letters; }, [&](const std::string& saved) { letters = saved; }}};
  if (mistake != "no model") objects.emplace_back("model", model);
  if (mistake == "own optimizer") objects.emplace_back("own", own);
  if (mistake == "same name") objects.emplace_back("total", count);
  const gputrain::RunOptions options{.max_steps = words.count("steps", 40),
                                     .checkpoint_steps = words.count("save", 0),
                                     .checkpoint_seconds = words.number("seconds", 0)};
  gputrain::Run run(group, objects, options);
  if (mistake == "two runs") const gputrain::Run second(group, objects, options);

  // Code that runs at each start must not disturb a resumed run.
  model[6]->parameters()[1].data().zero_();
  const Tensor fixed = torch::randn({4}, torch::kFloat64);
  run.log("baseline", 1);
  while (run.next_step()) {
    if (group.rank() == group.size() - 1) interrupt(words, run.step());
    const Tensor x = group.share_of(torch::randn({7, 4}, torch::kFloat64) + fixed);
    const Tensor errors = (model->forward(x) - x.sum(1, true)).square().sum();
    Tensor loss = errors;
    if (mistake == "plain backward") errors.backward();
    if (mistake != "plain backward") loss = parallel.backward({errors, static_cast<double>(x.size(0))});
    for (optim::Optimizer* each : std::vector<optim::Optimizer*>{&adam, &adamw, &sgd, &rmsprop, &adagrad}) each->step();
    schedule.step();
    if (mistake == "late group") adam.add_param_group(optim::OptimizerParamGroup({point}));
    lbfgs.step([&] {
      lbfgs.zero_grad();
      const Tensor height = (point[0] - 1).pow(4) + (point[1] - point[0]).square();
      height.backward();
      return height;
    });
    ++count;
    if (!is_plain) {  // each rank has its own
      total += norm(x.to(torch::kFloat32)).abs().sum().item<double>() + torch::rand({}, group.device()).item<double>();
      recent = torch::cat({recent.slice(0, -20), x.select(1, 0)});
      letters += static_cast<char>('a' + x[0][0].abs().mul(1000).item<std::int64_t>() % 26);
    }
    run.log("loss", run.step() == words.count("nan", 0) ? loss * NAN : loss);
    run.log("lr", adam.param_groups()[0].options().get_lr());
    std::this_thread::sleep_for(std::chrono::duration<double>(words.number("pace", 0)));
    if (run.step() == words.count("leave", 0)) break;
  }
  if (mistake == "no finish") return 0;
  const int code = run.finish();
  if (code == 0) run.log("test", 2);
  std::printf("rank %d ends: %ld %a %a %a %s, draws %a\n", group.rank(), count, total, recent.sum().item<double>(),
              norm->running_mean.sum().item<double>(), letters.c_str(), torch::rand({}).item<double>());
  return code;
}

}  // namespace

int main(int argc, char** argv) {
  return gputrain::run([&](gputrain::Group& group) { return train(group, Words(argc, argv)); });
}
