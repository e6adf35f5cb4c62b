#include "gputrain/cluster/ticket.h"

#include <catch2/catch_test_macros.hpp>
#include <source_location>

#include "gputrain/core/files.h"

namespace gputrain::cluster {

TEST_CASE("a ticket of the first format is read whole") {
  const Path source = std::source_location::current().file_name();
  const std::string text = core::read_file(source.parent_path() / "../fixtures/ticket-1.json");
  const auto ticket = parse_ticket(text);
  REQUIRE(ticket);
  CHECK((ticket->name == "lr/lr=0.01" && ticket->count == 2 && ticket->preemptible && !ticket->waits()));
  CHECK(text_of(*ticket) == text);
}

TEST_CASE("a ticket that is garbled, too large or of another format is left out") {
  const auto with = [](const std::string& field) { return parse_ticket(R"({"format_version": 1, )" + field + "}"); };
  CHECK(with(R"("added_later": [])"));
  for (const char* field :
       {R"("count": 0)", R"("count": 1e300)", R"("count": 4294967297)", R"("count": "1")", R"("cards": [1])",
        R"("queued": -1)", R"("ends": 1e308)", R"("name": null)", "\"name\": \"\xff\""})
    CHECK_FALSE(with(field));
  CHECK_FALSE(with(R"("name": ")" + std::string(Ticket::kMaxBytes, 'x') + '"'));
  for (const std::string& text :
       {std::string(), std::string("[]"), std::string(R"({"format_version": 2})"), std::string(9000, '[')})
    CHECK_FALSE(parse_ticket(text));
}

TEST_CASE("a ticket's name stays one short line of text") {
  const auto shown = [](const std::string& name) { return parse_ticket(text_of({.name = name}))->name; };
  CHECK(shown("a\x1b[2J\nb\xc2\x9b\xe2\x80\xae\x7f") == "a?[2J?b???");
  CHECK(shown("größe-实验") == "größe-实验");
  CHECK(shown(std::string(59, 'x') + "实验") == std::string(59, 'x'));
}

}  // namespace gputrain::cluster
