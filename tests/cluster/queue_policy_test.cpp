#include "gputrain/cluster/queue_policy.h"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <random>

namespace gputrain::cluster {

namespace {

// A machine whose launchers do at once what the policy says.
struct Server : QueueState {
  double now = 1;
  int limit = 0;

  explicit Server(int count) {
    for (int i = 0; i < count; ++i) cards.push_back({std::to_string(i)});
  }
  Ticket& operator[](const std::string& id) { return *std::ranges::find(tickets, id, &Ticket::id); }

  Ticket& join(const std::string& id, uid_t user, int count, bool preemptible = false) {
    Ticket ticket{.queued = ++now, .count = count, .preemptible = preemptible, .limit = limit, .id = id, .user = user};
    for (const Card& card : cards) ticket.cards.push_back(card.uuid);
    return tickets.emplace_back(ticket);
  }
  void end(const std::string& id) {
    for (const std::string& uuid : (*this)[id].cards) cards[std::stoi(uuid)].use = Card::Use::free;
    std::erase_if(tickets, [&](const Ticket& ticket) { return ticket.id == id; });
  }
  void queue_again(const std::string& id) {
    const Ticket before = (*this)[id];
    end(id);
    join(id, before.user, before.count, true);
  }
  Turns step() {
    Turns turns = decide_turns(*this);
    for (const auto& [id, given] : turns.starts) {
      Ticket& run = (*this)[id];
      REQUIRE((run.waits() && std::ssize(given) >= run.count));
      for (const int i : given) {
        REQUIRE((cards[i].use == Card::Use::free && std::ranges::count(run.cards, cards[i].uuid) == 1));
        cards[i].use = Card::Use::claimed;
      }
      run.cards.clear();
      for (const int i : given) run.cards.push_back(cards[i].uuid);
      run.started = ++now;
      for (Ticket& other : tickets) other.overtaken = other.waits() ? overtakes_after(other, run) : 0;
    }
    for (const auto& [id, user] : turns.give_back) {
      REQUIRE((*this)[id].preemptible);
      (*this)[id].leaving = true;
    }
    return turns;
  }
  std::string starters() {
    std::string ids;
    for (const auto& [id, given] : step().starts) ids += id;
    return ids;
  }
  std::string leavers() {
    std::string ids;
    for (const auto& [id, user] : step().give_back) ids += id;
    return ids;
  }
};

}  // namespace

TEST_CASE("the next turn goes to the user who holds the fewest, and then to the earliest") {
  Server server(2);
  for (const char* id : {"a", "b", "c"}) server.join(id, 1, 1);
  CHECK(server.starters() == "ab");
  server.join("d", 2, 1);
  server.join("e", 3, 1);
  CHECK(line_up(server)[2]->id == "c");
  server.end("a");
  CHECK(server.starters() == "d");
  server.end("b");
  CHECK(server.starters() == "c");
}

TEST_CASE("cards are kept for a large request, and only lent meanwhile") {
  Server server(2);
  server.join("a", 1, 1);
  server.step();
  server.join("b", 2, 2);
  server.join("c", 3, 1);
  CHECK(server.starters().empty());
  server.join("d", 3, 1, true);
  CHECK(server.starters() == "d");
  CHECK(server.leavers().empty());
  server.end("a");
  CHECK(server.leavers() == "d");
  CHECK(server.starters().empty());
  server.queue_again("d");
  CHECK(server.starters() == "b");
}

TEST_CASE("no cards are kept for a request that needs a forgotten, suspended or foreign one") {
  for (int kind = 0; kind < 3; ++kind) {
    Server server(2);
    server.join("a", 1, 1);
    server.step();
    if (kind == 0) server["a"].idle = {"0"};
    if (kind == 1) server["a"].suspended = true;
    if (kind == 2) server.cards[0].use = Card::Use::other;
    server.join("b", 2, 2);
    server.join("c", 3, 1);
    CHECK(server.starters() == "c");
  }
}

TEST_CASE("a borrower gives way only to a user who holds fewer, and with no more runs than are needed") {
  Server server(3);
  for (const char* id : {"a", "b", "c"}) server.join(id, 1, 1, true);
  server.step();
  server.join("d", 1, 1);
  CHECK(server.leavers().empty());
  server.join("e", 2, 1);
  CHECK(server.leavers() == "c");
  CHECK(server.leavers().empty());
  server.queue_again("c");
  CHECK(server.starters() == "e");
  server.join("f", 2, 1, true);
  CHECK(server.leavers().empty());
}

TEST_CASE("beyond the limit only preemptible runs start, and the others block nobody") {
  Server server(6);
  server.limit = 2;
  server.join("a", 1, 1).takes_all = true;
  server.join("b", 1, 1);
  server.join("c", 1, 3, true);
  server.join("d", 2, 1);
  CHECK(server.starters() == "acd");
  CHECK(server["a"].cards.size() == 2);
  CHECK(server.step().at_limit == std::vector<std::string>{"b"});
}

TEST_CASE("the processes of a program without a ticket count for their owner") {
  Server server(2);
  server.cards[0] = {"0", Card::Use::other, 1};
  server.join("a", 1, 1);
  server.join("b", 2, 1);
  CHECK(server.starters() == "b");
}

TEST_CASE("expected starts follow the ends that are known") {
  Server server(3);
  for (const char* id : {"a", "b", "c"}) server.join(id, 1, 1);
  server.step();
  server["a"].ends = 200;
  server["b"].ends = 100;
  server.join("d", 2, 2).ends = 500;
  server.join("e", 3, 2);
  server.join("f", 4, 1);
  CHECK(expected_starts(server, 50) == std::map<std::string, double>{{"d", 200}, {"e", 500}});
  server["e"].work_left = 30;
  CHECK(expected_starts(server, 50).at("f") == 530);
}

TEST_CASE("waiters that do not take their turns are passed over, even if they keep changing their tickets") {
  for (const bool changes : {false, true}) {
    Server server(1);
    for (int i = 0; i < 50; ++i) server.join(std::to_string(i), 1, 1);
    server.join("own", 2, 1);
    NoShows no_shows;
    int second = 0;
    for (; second < 100; ++second) {
      for (Ticket& ticket : server.tickets) ticket.id += changes && ticket.user == 1 ? "x" : "";
      QueueState seen = server;
      no_shows.remove_from(seen, "own");
      const Turns turns = decide_turns(seen);
      if (turns.starts.contains("own")) break;
      no_shows.observe(seen, turns, "own", second);
    }
    CHECK((second > NoShows::kGraceSeconds && second < 3 * NoShows::kGraceSeconds));
  }
}

TEST_CASE("on random workloads no card has two holders, the limit holds, borrowers settle and all runs end") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const auto below = [&](std::size_t bound) { return static_cast<int>(random() % bound); };
    const int size = 2 + below(7);
    Server server(size);
    server.limit = below(2) * (1 + below(size));
    const auto ids_of = [&](auto matches) {
      std::vector<std::string> ids;
      for (const Ticket& ticket : server.tickets) {
        if (matches(ticket)) ids.push_back(ticket.id);
      }
      return ids;
    };
    for (int joined = 0; joined < 60 || !server.tickets.empty();) {
      const auto running = ids_of([](const Ticket& ticket) { return !ticket.waits(); });
      if (joined < 60 && (running.empty() || below(5) < 3)) {
        const bool preemptible = below(2) == 0;
        const int most = preemptible || server.limit == 0 ? size : server.limit;
        Ticket& ticket =
            server.join(std::to_string(++joined), below(4), below(2) == 0 ? 1 : 1 + below(most), preemptible);
        if (!preemptible && below(5) == 0) ticket.cards.resize(ticket.count);
      } else {
        REQUIRE_FALSE(running.empty());
        server.end(running[below(running.size())]);
      }
      // With nobody coming or ending, the runs must come to rest. They finish their saves in any order.
      for (int round = 0;; ++round) {
        REQUIRE(round < 8 * size);
        const bool has_started = !server.step().starts.empty();
        const auto leaving = ids_of([](const Ticket& ticket) { return ticket.leaving; });
        if (!has_started && leaving.empty()) break;
        if (!leaving.empty()) server.queue_again(leaving[below(leaving.size())]);
      }
      for (uid_t user = 0; server.limit > 0 && user < 4; ++user)
        REQUIRE(cards_within_limit(server, user) <= server.limit);
    }
  }
}

TEST_CASE("an endless stream of small runs does not starve a large request, even of a user who holds more") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Server server(8);
    server.join("long", 0, 3);
    server.step();
    std::vector<std::string> running;
    constexpr int kBefore = 20;
    for (int turn = 0; turn <= kBefore || server["large"].waits(); ++turn) {
      REQUIRE(turn < kBefore + 40);
      if (turn == kBefore) server.join("large", 0, 2 + static_cast<int>(random() % 4));
      // As in a sweep, a run joins when another ends.
      while (server.tickets.size() < 12)
        server.join(std::to_string(server.now), 1 + random() % 6, 1, random() % 3 == 0);
      for (const auto& [id, cards] : server.step().starts) running.push_back(id);
      std::erase_if(running, [&](const std::string& id) {
        const bool leaves = server[id].leaving;
        if (leaves) server.queue_again(id);
        return leaves || id == "large";
      });
      if (running.size() < 3 && random() % 2 == 0) continue;
      if (!running.empty()) server.end(running.front()), running.erase(running.begin());
    }
  }
}

}  // namespace gputrain::cluster
