#include "gputrain/core/text.h"
#include "gputrain/formats/json.h"
#include "image_data_options.h"
#include "image_inference.h"

namespace gputrain::app {

namespace {

constexpr std::string_view kCsvHeader = "file,class,probability\n";

struct Prediction {
  std::string file;
  std::string name;
  double probability = 0;
};

/// A spreadsheet runs a cell that starts with one of these signs, unless an apostrophe comes first. Some split at a
/// semicolon or a tab, so those are quoted as well.
std::string csv_cell(std::string text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first != std::string::npos && first == text.find_first_of("=+-@") && !core::parse_number(text))
    text.insert(0, "'");
  if (text.find_first_of(",;\"\t\r\n") == std::string::npos) return text;
  return '"' + core::replace_all(text, "\"", "\"\"") + '"';
}

void classify(Network& network, const UnlabelledImages& found, const std::vector<std::string>& classes,
              torch::Device device, const TrainerOptions& options,
              const std::function<void(const Prediction&)>& visit) {
  const Sampler sampler(
      found.images->size(),
      {.batch_size = options.micro_batch > 0 ? options.micro_batch : options.batch_size, .shuffle = false});
  Loader loader(found.images, sampler,
                {.device = device, .workers = options.workers, .batches = sampler.batches_left()});
  const torch::NoGradGuard no_grad;
  network.to(device);
  network.eval();
  while (loader.position().epoch == 0) {
    const Batch batch = loader.next();
    const auto [probabilities, labels] = network.forward(batch[0]).softmax(1).cpu().max(1);
    const torch::Tensor indices = batch[1].cpu();
    for (std::int64_t row = 0; row < indices.size(0); ++row) {
      visit({found.names.at(indices[row].item<std::int64_t>()), classes.at(labels[row].item<std::int64_t>()),
             probabilities[row].item<double>()});
    }
  }
}

/// For weights that do not describe themselves, the training data has to.
std::vector<std::string> classes_from_data(const cli::Arguments& arguments, const ImageWeights& weights,
                                           ImageOptions& images) {
  if (!arguments.has("data")) {
    throw InputError(fmt::format("--data is missing, and {} does not name its classes", weights.file().string()),
                     "add the --data that it was trained on");
  }
  Fingerprints earlier;
  if (const auto& description = weights.description()) {
    earlier.training = description->split.training_data;
    images.hold_out = description->split.share;
    images.seed = description->split.seed;
  }
  const ImageData data = open_earlier_images(arguments.text("data"), images, earlier);
  report_data(data);
  images.size = data.height;
  images.width = data.width;
  images.channels = data.channels;
  images.augment = data.augment;  // it decides the centre crop
  return data.classes;
}

}  // namespace

void predict(Group& group, const cli::Arguments& arguments, const ImageWeights& weights,
             const TrainerOptions& options) {
  if (group.rank() != 0) return;
  ImageSetup setup = weights.setup(arguments, false);
  if (weights.names_classes() && arguments.has("data"))
    Notices().note("the weights name their classes, so --data is not read");
  const std::vector<std::string> classes =
      weights.names_classes() ? weights.description()->classes : classes_from_data(arguments, weights, setup.images);
  const auto network = weights.load_to_use(setup, classes);
  setup.images.hold_out = 0;
  const UnlabelledImages found = open_unlabelled_images(arguments.text("predict"), setup.images);
  const auto for_each = std::bind_front(classify, std::ref(*network), std::cref(found), std::cref(classes),
                                        group.device(), std::cref(options));
  if (!arguments.has("csv")) {
    return for_each([&](const Prediction& one) {
      fmt::print("{}\n",
                 arguments.flag("json")
                     ? formats::to_text({{"file", one.file}, {"class", one.name}, {"probability", one.probability}})
                     : fmt::format("{}\t{}\t{:.4f}", one.file, one.name, one.probability));
    });
  }
  const auto write_table = [&](const auto& write) {
    write(kCsvHeader);
    for_each([&](const Prediction& one) {
      write(fmt::format("{},{},{:.4f}\n", csv_cell(one.file), csv_cell(one.name), one.probability));
    });
  };
  const Path file = arguments.text("csv");
  if (file == "-") return write_table([](std::string_view line) { fmt::print("{}", line); });
  // The table takes the file's place, which must not happen to a device such as /dev/stdout.
  std::error_code absent;
  if (const auto status = std::filesystem::symlink_status(file, absent); exists(status) && !is_regular_file(status))
    throw InputError(fmt::format("--csv {} is not a plain file", file.string()),
                     "name a file, or give - to print the table");
  if (const std::string start = exists(file, absent) ? core::read_part(file, 0, kCsvHeader.size()) : "";
      !start.empty() && start != kCsvHeader) {
    throw InputError(fmt::format("--csv {} would replace a file that holds no predictions", file.string()),
                     "name another file, or remove that one first");
  }
  core::replace_file(
      file, [&](core::OutputFile& output) { write_table([&](std::string_view line) { output.write(line); }); });
  Notices().note(fmt::format("wrote {} to {}", core::counted(found.images->size(), "prediction"), file.string()));
}

}  // namespace gputrain::app
