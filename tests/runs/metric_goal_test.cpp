#include "gputrain/runs/metric_goal.h"

#include <catch2/catch_test_macros.hpp>

#include "gputrain/core/error.h"
#include "gputrain/runs/fits.h"

using gputrain::runs::is_fit_name;
using gputrain::runs::parse_goal;

TEST_CASE("a metric's direction is given, or follows from its name") {
  CHECK(parse_goal("mae", "it").text() == "mae:min");
  CHECK(parse_goal("top5_accuracy", "it").text() == "top5_accuracy:max");
  CHECK(parse_goal(" loss : MAX", "it").text() == "loss:max");
  CHECK(parse_goal("iou:cat:min", "it").text() == "iou:cat:min");
  for (const char* text : {"", ":max", "mae:", "mae:lowest", "gap", "dice_loss", "neg_mse", "terror"})
    CHECK_THROWS_AS(parse_goal(text, "it"), gputrain::InputError);
}

TEST_CASE("a fit's name stays one plain folder") {
  for (const char* name : {"2", "fold-0", "lr=0.1_b"}) CHECK(is_fit_name(name));
  for (const char* name : {"", "..", ".a", "-a", "a/b", "a b", "a:b"}) CHECK_FALSE(is_fit_name(name));
}
