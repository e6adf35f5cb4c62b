// What `gputrain data` needs the image libraries for.
#include <atomic>
#include <fmt/format.h>
#include <future>
#include <unistd.h>

#include "gputrain/core/log.h"
#include "gputrain/core/system_error.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/json.h"
#include "gputrain/images/collection.h"
#include "gputrain/images/names.h"
#include "gputrain/images/pixel_check.h"
#include "usage.h"

namespace gputrain::app {

namespace {

/// Enough to hide a file server's delays, and few enough for a login node.
constexpr int kVerifyThreads = 4;

/// Decodes every image, and gives the reason for each that is corrupt.
std::vector<std::string> verify(const images::ImageSource& source, const std::string& what, images::Notes& notes) {
  std::vector<std::string> faults(source.size());
  std::vector<images::PixelCheck> checks(kVerifyThreads);
  std::atomic<std::int64_t> next = 0;
  std::vector<std::future<void>> threads;
  threads.reserve(checks.size());
  for (images::PixelCheck& check : checks) {
    threads.push_back(std::async(std::launch::async, [&] {
      for (std::int64_t index = next++; index < source.size(); index = next++) {
        try {
          check.add(source, index);
        } catch (const InputError& error) {
          faults[index] = error.what();
        }
        if (index % 256 == 0 && ::isatty(STDERR_FILENO) != 0)
          core::log_transient(fmt::format("{} of {} {}", index, source.size(), what));
      }
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  core::clear_transient();
  for (int i = 1; i < kVerifyThreads; ++i) checks[0].merge(checks[i]);
  checks[0].report(what, notes);
  std::erase(faults, "");
  return faults;
}

int show_data(const cli::Arguments& arguments) {
  if (arguments.rest().size() != 1) throw InputError("data takes one path", "see `gputrain data --help`");
  // Images in a format that is not read are then listed with the corrupt ones.
  images::Reading reading{.seed = static_cast<std::uint64_t>(*arguments.integer("seed", 0, INT64_MAX)),
                          .skip_corrupt = arguments.flag("verify") || arguments.flag("skip-corrupt"),
                          .checks_pixels = !arguments.flag("verify")};
  read_reading_options(arguments, reading);
  images::Collection data = images::open_collection(arguments.rest()[0], reading);
  std::vector<std::string> corrupt;
  if (arguments.flag("verify")) {
    corrupt = verify(*data.train, "training images", data.notes);
    if (data.validation)
      corrupt = core::concatenated(corrupt, verify(*data.validation, "validation images", data.notes));
  }
  const auto train = images::class_counts(data.train.get(), data.classes.size());
  const auto validation = images::class_counts(data.validation.get(), data.classes.size());
  if (arguments.flag("json")) {
    Json facts = {{"format", data.format},
                  {"layout", data.notes.layout},
                  {"split", data.split},
                  {"classes", data.classes},
                  {"training", train},
                  {"validation", validation},
                  {"warnings", data.notes.warnings},
                  {"passed_over", data.notes.passed_over}};
    if (arguments.flag("verify")) facts["corrupt"] = corrupt;
    fmt::print("{}\n", formats::to_text(facts));
    return corrupt.empty() ? kExitFinished : kExitFailed;
  }
  std::vector<std::vector<std::string>> rows = {{"CLASS", "TRAINING", "VALIDATION"}};
  for (std::size_t label = 0; label < data.classes.size(); ++label) {
    rows.push_back(
        {images::shown(data.classes[label]), std::to_string(train[label]), std::to_string(validation[label])});
  }
  fmt::print("{}\n{}\n\n{}", images::headline(data), images::summary(data, 0), core::format_table(rows));
  if (arguments.flag("verify")) {
    const std::int64_t all = data.train->size() + (data.validation ? data.validation->size() : 0);
    fmt::print("\n{}{}{} of {} decoded\n", core::join(corrupt, "\n"), corrupt.empty() ? "" : "\n",
               all - std::ssize(corrupt), core::counted(all, "image"));
  }
  std::fflush(stdout);
  for (const std::string& warning : data.notes.warnings) core::log_warning(core::replace_all(warning, "\n", "\n  "));
  return corrupt.empty() ? kExitFinished : kExitFailed;
}

}  // namespace
}  // namespace gputrain::app

int main(int argc, char** argv) {
  try {
    return gputrain::app::show_data({gputrain::app::data_usage(), {argv + 1, argv + argc}});
  } catch (...) {
    const gputrain::Error error = gputrain::core::current_error();
    gputrain::core::log_error(error);
    return error.exit_code();
  }
}
