#include "gputrain/launch/rerun/argument_change.h"

#include <catch2/catch_test_macros.hpp>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"

namespace gputrain::launch {

namespace {

std::string after_change(const std::string& program, const std::string& change, const std::string& dropped = "") {
  return core::join(change_arguments(core::words_of(program), core::words_of(change), core::words_of(dropped)).program,
                    " ");
}

}  // namespace

TEST_CASE("a change takes the place and the spelling of the old value") {
  CHECK(after_change("t --lr 0.1 --seed 1", "--lr=0.01") == "t --lr 0.01 --seed 1");
  CHECK(after_change("t --lr=0.1 --seed 1", "--lr 0.01") == "t --lr=0.01 --seed 1");
  CHECK(after_change("t lr=0.1 seed=1", "--lr 0.01") == "t lr=0.01 seed=1");
  CHECK(after_change("t +opt.lr=0.1 a=[1,2]", "opt.lr=0.01 a=[3]") == "t +opt.lr=0.01 a=[3]");
  CHECK(after_change("t lr=0.1", "~lr") == "t ~lr");
  CHECK(after_change("t --batch_size 8", "--batch-size 16") == "t --batch_size 16");
  CHECK(after_change("t --shift -1 -n 2", "--shift -2e-3 -n 3") == "t --shift -2e-3 -n 3");
  CHECK(after_change("t --flags a", "--flags=-O2") == "t --flags=-O2");
  CHECK(after_change("t --lr-decay 0.5", "--lr 1") == "t --lr-decay 0.5 --lr 1");
}

TEST_CASE("a change leaves what starts the script alone, but reaches its variables") {
  CHECK(after_change("python -m pkg -m a", "-m b") == "python -m pkg -m b");
  CHECK(after_change("torchrun --max-restarts 1 t.py", "--max-restarts 2") ==
        "torchrun --max-restarts 1 t.py --max-restarts 2");
  CHECK(after_change("env LR=1 python t.py", "LR=2") == "env LR=2 python t.py");
  CHECK(after_change("t -- file", "--lr 1") == "t --lr 1 -- file");
}

TEST_CASE("a change of a list or a repeated option replaces all of it") {
  CHECK(after_change("t --layers 8 8 8 data.csv", "--layers 16") == "t --layers 16 data.csv");
  CHECK(after_change("t --layers 8", "--layers 16 16") == "t --layers 16 16");
  CHECK(after_change("t --layers 8 data.csv", "--layers 16 16") == "t --layers 16 16 data.csv");
  CHECK(after_change("t --freeze a --lr 1 --freeze b", "--freeze c --freeze d") == "t --freeze c --freeze d --lr 1");
  CHECK(after_change("t --set a=1 --set b=2", "--set b=3") == "t --set a=1 --set b=3");
  CHECK(after_change("t --set a=1 b=2", "a=3 b=4") == "t --set a=3 b=4");
  CHECK(after_change("t --fast data.csv", "--fast") == "t --fast data.csv");
  CHECK(after_change("t --fast --lr 1", "", "fast") == "t --lr 1");
}

TEST_CASE("a change that could mean two things is refused") {
  CHECK_THROWS_AS(after_change("t --opt adam data.csv", "--opt sgd"), InputError);
  CHECK(after_change("t --opt adam data.csv", "--opt=sgd") == "t --opt sgd data.csv");
  CHECK(after_change("t --files a b", "--files c", "files") == "t --files c");
  CHECK_THROWS_AS(after_change("t data.csv", "other.csv"), InputError);
  CHECK_THROWS_AS(after_change("t --lr 1", "", "seed"), InputError);
  CHECK_THROWS_AS(after_change("sh -c train", "--lr 1"), InputError);
}

}  // namespace gputrain::launch
