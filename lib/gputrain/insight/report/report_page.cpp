#include "gputrain/insight/report/report_page.h"

#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/core/installation.h"
#include "gputrain/core/text.h"

namespace gputrain::insight {

Json page_data(const std::string& name, const runs::RunDirectory& run, const History& history, const Summary& summary) {
  const Json description = run.description();
  Json data = {{"name", name},          {"summary", summary.lines},     {"figures", summary.figures},
               {"fits", Json::array()}, {"evaluations", Json::array()}, {"attempts", Json::array()}};
  data["origin"] =
      Json::array({Json::array({"directory", run.path().string()}),
                   Json::array({"command", core::shell_join(formats::field(description, "command", Command{}))}),
                   Json::array({"git commit", formats::text_field(description, "git_commit")})});
  for (const FitHistory& fit : history.fits) {
    Json one = {{"name", history.is_one_fit() ? name : fmt::format("{} fit {}", name, fit.name)},
                {"series", Json::object()},
                {"settings", formats::object_field(fit.directory.description(), "settings")}};
    for (const auto& [metric, series] : fit.series) one["series"][metric] = series.points();
    data["fits"].push_back(std::move(one));
  }
  for (const runs::Evaluation& evaluation : history.evaluations) {
    data["evaluations"].push_back(runs::to_json(evaluation));
    data["evaluations"].back().update(
        {{"weights", evaluation.weights}, {"data", evaluation.data}, {"date", evaluation.date}});
  }
  for (const runs::Attempt& attempt : history.attempts) {
    data["attempts"].push_back({{"started", attempt.started},
                                {"ended", attempt.ended},
                                {"from_step", attempt.from_step},
                                {"job_id", attempt.job_id},
                                {"exit_code", attempt.exit_code},
                                {"reason", attempt.reason}});
  }
  return data;
}

std::string render_page(const Json& runs, const Json& sweeps) {
  const Path folder = core::shared_files() / "report";
  const Path plotly = core::shared_files() / "plotly.min.js";
  if (!std::filesystem::exists(plotly)) {
    throw Error(
        "this gputrain was built without Plotly, which draws the page's charts",
        "build it with -DGPUTRAIN_PLOTLY=FILE, naming the plotly.min.js of `pip install plotly`; or add --no-html",
        Error::Kind::permanent);
  }
  // Inside a script element only "<" can end the text, and in JSON it occurs only in strings.
  const auto data = [](const char* id, const Json& value) {
    return fmt::format("<script id=\"{}\" type=\"application/json\">{}</script>\n", id,
                       core::replace_all(formats::to_text(value), "<", "\\u003c"));
  };
  const std::string scripts =
      fmt::format("{}{}<script>{}</script>\n<script>{}</script>", data("runs", runs), data("sweeps", sweeps),
                  core::read_file(plotly), core::read_file(folder / "report.js"));
  return core::replace_all(core::read_file(folder / "report.html"), "<!-- scripts -->", scripts);
}

}  // namespace gputrain::insight
