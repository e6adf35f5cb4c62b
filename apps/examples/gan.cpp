// A GAN with a gradient penalty, in a loop of its own. It learns to draw points from eight spots on a ring, and it can
// be stopped, requeued and resumed on any number of GPUs:
//
//   gputrain run --gpus 2 -- example-gan [STEPS]

#include <gputrain/gputrain.h>
#include <numbers>

namespace nn = torch::nn;
using torch::Tensor;

constexpr std::int64_t kBatch = 128, kNoise = 8, kWidth = 64;

static nn::Sequential network(std::int64_t from, std::int64_t to) {
  return nn::Sequential(nn::Linear(from, kWidth), nn::SiLU(), nn::Linear(kWidth, kWidth), nn::SiLU(),
                        nn::Linear(kWidth, to));
}

static Tensor real_points() {
  const Tensor angle = torch::randint(8, {kBatch, 1}, torch::kFloat32) * (std::numbers::pi / 4);
  return torch::cat({angle.cos(), angle.sin()}, 1) * 2 + torch::randn({kBatch, 2}) * 0.05;
}

int main(int argc, char** argv) {
  return gputrain::run([&](gputrain::Group& group) {
    const std::int64_t steps = argc > 1 ? std::stoll(argv[1]) : 2000;
    // With one seed, all ranks draw the same batches, and each takes its share.
    torch::manual_seed(0);
    nn::Sequential generator = network(kNoise, 2), critic = network(2, 1);
    gputrain::DataParallel parallel_generator(group, generator.ptr()), parallel_critic(group, critic.ptr());
    const auto settings = torch::optim::AdamOptions(2e-3).betas({0.5, 0.99});
    torch::optim::Adam generator_adam(generator->parameters(), settings), critic_adam(critic->parameters(), settings);
    const auto fake_points = [&] { return generator->forward(group.share_of(torch::randn({kBatch, kNoise}))); };

    gputrain::Run run(group,
                      {{"generator", generator},
                       {"critic", critic},
                       {"generator_adam", generator_adam},
                       {"critic_adam", critic_adam}},
                      {.max_steps = steps});
    while (run.next_step()) {
      // The critic learns from real points, fake points and the penalty in a single `backward`.
      const Tensor real = group.share_of(real_points()).requires_grad_();
      const auto count = static_cast<double>(real.size(0));
      const Tensor score = critic->forward(real);
      const Tensor slope = torch::autograd::grad({score.sum()}, {real}, {}, true, /*create_graph=*/true)[0];
      const Tensor losses = torch::softplus(-score) + torch::softplus(critic->forward(fake_points().detach()));
      const Tensor critic_loss = parallel_critic.backward({losses.sum() + 0.1 * slope.square().sum(), count});
      critic_adam.step();

      // The generator's loss passes through the critic. Freezing the critic meanwhile saves the work of its gradients.
      for (const Tensor& weight : critic->parameters()) weight.set_requires_grad(false);
      const Tensor fake = fake_points();
      const Tensor generator_loss = parallel_generator.backward({torch::softplus(-critic->forward(fake)).sum(), count});
      for (const Tensor& weight : critic->parameters()) weight.set_requires_grad(true);
      generator_adam.step();

      if (run.step() % 50 != 0) continue;
      const Tensor off_ring = (fake.detach().norm(2, 1) - 2).abs().sum();
      group.all_reduce(off_ring);
      run.log("critic_loss", critic_loss);
      run.log("generator_loss", generator_loss);
      run.log("distance_from_ring", off_ring / kBatch);
    }
    return run.finish();
  });
}
