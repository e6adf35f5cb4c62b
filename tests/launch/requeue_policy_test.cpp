#include "gputrain/launch/controller/requeue_policy.h"

#include <catch2/catch_test_macros.hpp>

#include "gputrain/core/random.h"

namespace {

using gputrain::launch::AttemptEnd;
using gputrain::launch::StopCause;
using Next = gputrain::launch::Decision::Next;

Next after(const std::function<void(AttemptEnd&)>& change) {
  AttemptEnd ending{.outcome = {.code = 75},
                    .resumable = true,
                    .has_checkpoint = true,
                    .job = gputrain::slurm::Job{.state = "RUNNING"}};
  change(ending);
  return gputrain::launch::decide_next_step(ending, 3, 0).next;
}

}  // namespace

TEST_CASE("only Slurm's interruptions and crashes after a save are requeued") {
  CHECK(after([](AttemptEnd& e) { e.cause = StopCause::time_limit; }) == Next::requeue);
  CHECK(after([](AttemptEnd& e) { e.job->preempted = true; }) == Next::requeue);
  CHECK(after([](AttemptEnd& e) { e.outcome.signal = SIGUSR1; }) == Next::requeue);
  CHECK(after([](AttemptEnd& e) { e.outcome.code = 1; }) == Next::requeue);

  CHECK(after([](AttemptEnd& e) { e.outcome.signal = SIGTERM; }) == Next::nothing);
  CHECK(after([](AttemptEnd& e) { e.cause = StopCause::time_limit, e.job->state = "COMPLETING"; }) == Next::nothing);
  CHECK(after([](AttemptEnd& e) { e.job->preempted = true, e.cause = StopCause::user; }) == Next::nothing);
  CHECK(after([](AttemptEnd& e) { e.job->preempted = true, e.cause = StopCause::deadline; }) == Next::nothing);
  CHECK(after([](AttemptEnd& e) { e.job->preempted = true, e.resumable = false; }) == Next::nothing);
  CHECK(after([](AttemptEnd& e) { e.job->preempted = true, e.attempts_without_progress = 3; }) == Next::nothing);
  CHECK(after([](AttemptEnd& e) { e.job->restarts = 1, e.signal = SIGUSR1; }) == Next::nothing);
  CHECK(after([](AttemptEnd& e) { e.outcome.code = 2; }) == Next::nothing);
  CHECK(after([](AttemptEnd& e) { e.outcome.code = 1, e.permanent = true; }) == Next::nothing);
  CHECK(after([](AttemptEnd& e) { e.outcome.code = 1, e.has_checkpoint = false; }) == Next::nothing);
}

TEST_CASE("a run that gave its GPUs back queues again, unless it has finished or its user has stopped it") {
  const auto next = [](AttemptEnd ending) {
    ending.cause = StopCause::others_turn;
    return decide_next_step(ending, 1, 0).next;
  };
  CHECK(next({.outcome = {.code = gputrain::kExitStopped}, .attempts_without_progress = 9}) == Next::queue_again);
  CHECK(next({.outcome = {.code = gputrain::kExitFailed}}) == Next::queue_again);
  CHECK(next({.outcome = {.code = gputrain::kExitFinished}}) == Next::nothing);
  CHECK(next({.outcome = {.code = gputrain::kExitStopped}, .signal = SIGTERM}) == Next::nothing);
  CHECK(next({.outcome = {.code = gputrain::kExitFailed}, .permanent = true}) == Next::nothing);
}

TEST_CASE("a program that may still be starting is requeued after preemption alone") {
  const auto starting = [](const std::function<void(AttemptEnd&)>& change) {
    return after([&](AttemptEnd& e) {
      e.outcome.code = 143, e.resumable = false, e.has_checkpoint = false, e.may_be_starting = true;
      change(e);
    });
  };
  CHECK(starting([](AttemptEnd& e) { e.job->preempted = true; }) == Next::requeue);
  CHECK(starting([](AttemptEnd& e) { e.job->preempted = true, e.attempts_without_progress = 3; }) == Next::nothing);
  CHECK(starting([](AttemptEnd& e) { e.job->reason = "TimeLimit"; }) == Next::nothing);
  CHECK(starting([](AttemptEnd& e) { e.job->state = "COMPLETING"; }) == Next::nothing);
}

TEST_CASE("the default warning comes two minutes early, and leaves most of a short job") {
  using gputrain::Seconds;
  CHECK(gputrain::launch::default_warning_time(Seconds(8 * 3600)) == Seconds(120));
  CHECK(gputrain::launch::default_warning_time(Seconds(80)) == Seconds(10));
}

TEST_CASE("a program that cannot resume has failed if its time limit kills it") {
  AttemptEnd ending{.outcome = {.code = 143},
                    .job = gputrain::slurm::Job{.state = "COMPLETING", .reason = "TimeLimit"}};
  CHECK(gputrain::launch::decide_next_step(ending, 3, 0).state == gputrain::runs::State::failed);
  ending.outcome.code = 75;
  CHECK(gputrain::launch::decide_next_step(ending, 3, 0).state == gputrain::runs::State::stopped);
}

TEST_CASE("whatever has happened, only an unfinished run that can resume and still makes progress is requeued") {
  using gputrain::runs::State;
  gputrain::core::Random dice(6);
  const auto coin = [&] { return dice.below(2) == 0; };
  const auto one_of = [&](auto... values) { return std::array{values...}.at(dice.below(sizeof...(values))); };
  int requeued = 0;
  for (int round = 0; round < 20000; ++round) {
    AttemptEnd end{.outcome = {.code = one_of(0, 1, 2, 75, 130, 137, 143), .signal = one_of(0, 0, SIGUSR1, SIGTERM)},
                   .cause = static_cast<StopCause>(dice.below(5)),
                   .signal = one_of(0, 0, SIGUSR1, SIGTERM),
                   .resumable = coin(),
                   .has_checkpoint = coin(),
                   .permanent = coin(),
                   .attempts_without_progress = one_of(0, 2, 3),
                   .restarts_done = one_of(0, 1)};
    if (coin())
      end.job = {.state = one_of("RUNNING", "RUNNING", "COMPLETING", "TIMEOUT", "NODE_FAIL"),
                 .preempted = coin(),
                 .restarts = one_of(0, 0, 1)};
    const auto decision = gputrain::launch::decide_next_step(end, 3, 1);
    CAPTURE(round);
    REQUIRE((decision.state == State::finished) == (end.outcome.code == 0));
    const bool is_final =
        end.outcome.code == 2 || end.permanent || end.cause == StopCause::user || end.cause == StopCause::deadline;
    if (is_final) REQUIRE(has_ended(decision.state));
    if (decision.next == Next::restart) REQUIRE((!end.job && end.restarts_done == 0));
    if (decision.next != Next::requeue) continue;
    ++requeued;
    REQUIRE((decision.state == State::queued && end.resumable && end.attempts_without_progress < 3));
    REQUIRE(end.job.value().restarts == 0);  // or Slurm has requeued it already
  }
  CHECK(requeued > 50);
}
