#include <algorithm>
#include <fmt/format.h>

#include "command.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/fetch.h"
#include "gputrain/datasets/hub.h"
#include "gputrain/datasets/hub_client.h"
#include "gputrain/formats/json.h"

namespace gputrain::app {

namespace {

std::vector<datasets::CatalogueItem> named(const std::vector<std::string>& names,
                                           const std::vector<datasets::CatalogueItem>& known) {
  std::vector<datasets::CatalogueItem> items;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(known, name, &datasets::CatalogueItem::name);
    if (found == known.end()) {
      std::vector<std::string> choices;
      std::ranges::transform(known, std::back_inserter(choices), &datasets::CatalogueItem::name);
      throw InputError(fmt::format("there is nothing named '{:.80}' to fetch", name),
                       core::did_you_mean(name, choices) + "the names are " + core::join(choices, ", ") +
                           ", and hf:ORG/NAME for the Hugging Face Hub");
    }
    items.push_back(*found);
  }
  return items;
}

int fetch(cli::Arguments& arguments, const Environment& environment) {
  std::vector<datasets::CatalogueItem> items = datasets::catalogue(environment);
  std::vector<std::string> names;
  std::vector<std::string> repositories;
  for (const std::string& name : arguments.rest()) (datasets::is_hub_name(name) ? repositories : names).push_back(name);
  for (const std::string& name : repositories) datasets::parse_hub_name(name);  // a mistake fetches nothing
  if (!arguments.rest().empty()) {
    items = named(names, items);
    for (const datasets::CatalogueItem& item : items) {
      if (!datasets::fetch(item, environment)) core::log_notice(item.name + " is in the cache already, and whole");
    }
  }
  Json facts = Json::array();
  std::vector<std::vector<std::string>> rows;
  const auto list = [&](const std::string& name, const std::string& summary, const std::string& path) {
    const bool fetched = std::filesystem::exists(path);
    facts.push_back({{"name", name}, {"summary", summary}, {"fetched", fetched}, {"path", path}});
    rows.push_back({name, summary, fetched ? path : "not fetched"});
  };
  for (const datasets::CatalogueItem& item : items)
    list(item.name, item.summary, datasets::cached_path(item, environment));
  for (const std::string& name : repositories) {
    const Path folder = datasets::fetch_from_hub(name, environment);
    list(name, fmt::format("commit {:.12}", folder.filename().string()), folder);
  }
  fmt::print("{}", arguments.flag("json") ? formats::to_text(facts) + "\n" : core::format_table(rows));
  return 0;
}

}  // namespace

Subcommand fetch_command() {
  return {
      {.command = "gputrain fetch",
       .synopsis = "[--json] [NAME...]",
       .summary = "Download data sets and weights by name, for --data and --weights.\n"
                  "hf:ORG/NAME[@REVISION] is a repository of the Hugging Face Hub, for gputrain-finetune's --model.\n"
                  "Without a name, it lists them. GPUTRAIN_CACHE moves the cache from ~/.cache/gputrain.",
       .options = {kJsonOption},
       .examples = {"gputrain fetch", "GPUTRAIN_CACHE=/scratch/$USER/cache gputrain fetch cifar10 resnet50",
                    "gputrain fetch hf:HuggingFaceTB/SmolLM2-135M-Instruct"},
       .rest = cli::Usage::Rest::words},
      fetch};
}

}  // namespace gputrain::app
