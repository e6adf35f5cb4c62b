#include "gputrain/runs/fits.h"

#include <algorithm>
#include <fmt/format.h>
#include <map>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/runs/checkpoints.h"

namespace gputrain::runs {

bool is_fit_name(const std::string& name) {
  constexpr std::size_t kLongest = 100;
  const auto is_plain = [](unsigned char c) { return c < 128 && std::isalnum(c) != 0; };
  return !name.empty() && name.size() <= kLongest && is_plain(name[0]) &&
         std::ranges::all_of(name, [&](char c) { return is_plain(c) || c == '-' || c == '_' || c == '.' || c == '='; });
}

std::vector<FitDirectory> inner_fits(const RunDirectory& run) {
  std::map<std::pair<std::int64_t, std::string>, RunDirectory> in_order;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(run.fits(), missing)) {
    const std::string name = entry.path().filename();
    const auto text = is_fit_name(name) ? core::try_read_file(entry.path() / "run.json") : std::nullopt;
    if (text)
      in_order.emplace(std::pair(formats::count_field(formats::object_or_empty(*text), "fit_number"), name),
                       run.fit(name));
  }
  std::vector<FitDirectory> fits;
  fits.reserve(in_order.size());
  for (const auto& [place, directory] : in_order) fits.push_back({place.second, directory});
  return fits;
}

std::vector<FitDirectory> list_fits(const RunDirectory& run) {
  std::vector<FitDirectory> fits = inner_fits(run);
  if (fits.empty() || std::filesystem::exists(run.metrics())) fits.insert(fits.begin(), {kTopFit, run});
  return fits;
}

RunDirectory find_fit(const RunDirectory& run, const std::string& name) {
  std::vector<std::string> names;
  for (const FitDirectory& fit : list_fits(run)) {
    if (fit.name == name) return fit.directory;
    names.push_back(fit.name);
  }
  throw InputError(fmt::format("{} has no fit '{:.100}'", run.path().string(), name),
                   "choose one of: " + core::join(names, ", "));
}

std::int64_t saved_steps(const RunDirectory& run) {
  std::int64_t steps = 0;
  for (const FitDirectory& fit : list_fits(run)) steps += newest_step(fit.directory);
  return steps;
}

}  // namespace gputrain::runs
