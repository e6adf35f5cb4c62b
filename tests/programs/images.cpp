// Opens a data set and writes what it finds, for tests that compare it with torchvision:
//   test-images PATH RESULT.safetensors [SETTING=VALUE...]
// Sample i has the seed i. With `seconds`, it times the loading of training batches instead. With `gpu`, the images
// take the way that they take in training on one; with `compact` and `seconds`, only the host's part of that is timed.

#include "gputrain/data/images.h"

#include <ctime>
#include <fmt/format.h>

#include "gputrain/comm/group.h"
#include "gputrain/core/clock.h"
#include "gputrain/core/log.h"
#include "gputrain/core/random.h"
#include "gputrain/core/system_error.h"
#include "gputrain/data/compact_dataset.h"
#include "gputrain/formats/json.h"
#include "gputrain/models/tensor_file.h"

namespace gputrain {
namespace {

using Settings = std::map<std::string, std::string>;

double thread_seconds() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

Json speed_of(const Dataset& dataset, double seconds, std::size_t batch, bool compact) {
  core::Random random(0);
  std::vector<Sample> samples(batch);
  const core::Stopwatch watch;
  const double start = thread_seconds();
  double images = 0;
  while (watch.elapsed().count() < seconds) {
    for (Sample& sample : samples) sample = {random.below(dataset.size()), random.next()};
    const Batch loaded =
        compact ? dynamic_cast<const data::CompactDataset&>(dataset).load_compact(samples) : dataset.load(samples);
    images += static_cast<double>(loaded[0].size(0));
  }
  return {{"images_per_second", images / watch.elapsed().count()},
          {"images_per_cpu_second", images / (thread_seconds() - start)}};
}

Batch load_onto(torch::Device device, const Dataset& dataset, const std::vector<Sample>& samples) {
  if (device.is_cpu()) return dataset.load(samples);
  const auto& images = dynamic_cast<const data::CompactDataset&>(dataset);
  Batch batch = images.load_compact(samples);
  for (torch::Tensor& tensor : batch) tensor = tensor.to(device);
  return images.expander(device)(batch);
}

void dump(const std::string& name, const Dataset& dataset, std::int64_t most, torch::Device device, Json& facts,
          models::Tensors& tensors) {
  facts[name] = {{"size", dataset.size()}, {"fingerprint", dataset.fingerprint()}};
  std::vector<Sample> samples;
  for (std::int64_t i = 0; i < std::min(most, dataset.size()); ++i) {
    samples.push_back({i, static_cast<std::uint64_t>(i)});
  }
  const Batch batch = load_onto(device, dataset, samples);
  facts[name]["strides"] = batch[0].strides().vec();
  tensors[name] = batch[0];
  tensors[name + "_labels"] = batch[1];
}

Json examine(const Path& path, Settings settings, torch::Device device, models::Tensors& tensors) {
  settings.merge(Settings{{"size", "0"},
                          {"channels", "0"},
                          {"augment", "auto"},
                          {"normalize", "unit"},
                          {"hold_out", "0.1"},
                          {"seed", "0"},
                          {"most", "1000"},
                          {"batch", "64"}});
  const ImageOptions options{.size = std::stoi(settings["size"]),
                             .channels = std::stoi(settings["channels"]),
                             .augment = settings["augment"],
                             .normalize = settings["normalize"],
                             .hold_out = std::stod(settings["hold_out"]),
                             .seed = std::stoull(settings["seed"]),
                             .skip_corrupt = settings.contains("skip_corrupt"),
                             .val_data = settings["val_data"],
                             .layout = settings["layout"]};
  const std::int64_t most = std::stoll(settings["most"]);
  Json facts;
  if (settings.contains("unlabelled")) {
    const UnlabelledImages data = open_unlabelled_images(path, options);
    facts["names"] = data.names;
    dump("images", *data.images, most, device, facts, tensors);
    return facts;
  }
  const core::Stopwatch opening;
  const ImageData data = open_images(path, options);
  facts = {{"classes", data.classes}, {"augment", data.augment}, {"description", data.description}};
  facts["seconds_to_open"] = opening.elapsed().count();
  if (settings.contains("seconds")) {
    facts.update(speed_of(*data.train, std::stod(settings["seconds"]), std::stoul(settings["batch"]),
                          settings.contains("compact")));
    return facts;
  }
  dump("train", *data.train, most, device, facts, tensors);
  if (data.validation) dump("validation", *data.validation, most, device, facts, tensors);
  const std::string status = core::read_file("/proc/self/status");
  facts["peak_kb"] = std::stoll(status.substr(status.find("VmHWM:") + 6));
  return facts;
}

void report(const std::vector<std::string>& words) {
  Settings settings;
  for (const std::string& word : std::span(words).subspan(2)) {
    settings[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  std::optional<Group> group;
  const torch::Device device = settings.contains("gpu") ? group.emplace().device() : torch::kCPU;
  if (group && device.is_cpu()) throw InputError("there is no GPU", "leave `gpu` out");
  models::Tensors tensors;
  fmt::print("{}\n", formats::to_text(examine(words.at(0), settings, device, tensors)));
  if (tensors.empty()) return;
  core::OutputFile output(words.at(1));
  models::write_tensors(tensors, {}, [&](std::string_view piece) { output.write(piece); });
}

}  // namespace
}  // namespace gputrain

int main(int argc, char** argv) {
  try {
    if (argc < 3) throw gputrain::InputError("too few arguments", "give PATH RESULT [SETTING=VALUE...]");
    gputrain::report({argv + 1, argv + argc});
  } catch (...) {
    const gputrain::Error error = gputrain::core::current_error();
    gputrain::core::log_error(error);
    return error.exit_code();
  }
}
