#include "gputrain/cluster/ticket.h"

#include <algorithm>
#include <regex>

#include "gputrain/cluster/visible_gpus.h"
#include "gputrain/formats/json.h"

namespace gputrain::cluster {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Ticket, name, queued, cards, count, takes_all, preemptible, limit,
                                                overtaken, started, ends, work_left, leaving, idle)

namespace {

std::string shortened(const std::string& name) {
  constexpr std::size_t kMaxRunName = 60;
  if (name.size() <= kMaxRunName) return name;
  std::size_t end = kMaxRunName;
  while (end > 0 && (static_cast<unsigned char>(name[end]) & 0xC0U) == 0x80U) --end;  // within a letter of UTF-8
  return name.substr(0, end);
}

std::string without_controls(const std::string& name) {
  // In UTF-8: C0 and C1, and the marks that break a line or turn its direction.
  static const std::regex controls(
      R"([\x00-\x1f\x7f]|\xc2[\x80-\x9f]|\xe2\x80[\x8e\x8f\xa8-\xae]|\xe2\x81[\xa6-\xa9])");
  const bool is_plain = std::ranges::all_of(name, [](char letter) { return letter >= ' ' && letter <= '~'; });
  return is_plain ? name : std::regex_replace(name, controls, "?");
}

bool is_sound(const Ticket& ticket) {
  constexpr double kYear3000 = 3.25e10;
  const auto is_time = [](double time) { return time >= 0 && time < kYear3000; };
  return is_time(ticket.work_left) && is_time(ticket.queued) && is_time(ticket.started) && is_time(ticket.ends) &&
         ticket.count >= 1 && ticket.count <= kMaxGpus && ticket.limit >= 0 && ticket.overtaken >= 0;
}

}  // namespace

std::string text_of(Ticket ticket) {
  ticket.name = shortened(ticket.name);
  Json object = ticket;
  object["format_version"] = Ticket::kFormatVersion;
  return formats::to_text(object) + "\n";
}

std::optional<Ticket> parse_ticket(std::string_view text) {
  if (text.size() > Ticket::kMaxBytes) return std::nullopt;
  try {
    const Json object = formats::object_or_empty(text);
    if (object.value("format_version", Json()) != Ticket::kFormatVersion) return std::nullopt;
    // The library would cast any other number without a check.
    for (const char* key : {"count", "limit", "overtaken"}) {
      if (const Json number = object.value(key, Json(0)); number < 0 || number > kMaxGpus) return std::nullopt;
    }
    auto ticket = object.get<Ticket>();
    ticket.name = without_controls(shortened(ticket.name));
    return is_sound(ticket) ? std::optional(ticket) : std::nullopt;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

}  // namespace gputrain::cluster
