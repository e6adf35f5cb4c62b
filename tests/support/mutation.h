#pragma once

// Whatever is done to a file, reading it gives a result or an InputError. GPUTRAIN_MUTATIONS sets the
// number of tries a file, for a longer search under the sanitizers.

#include <catch2/catch_test_macros.hpp>

#include "gputrain/core/error.h"
#include "gputrain/core/process.h"
#include "gputrain/core/random.h"
#include "support/scratch.h"

namespace gputrain::testing {

/// Headers are at the start of a file, and the tables of a zip file or pickle at its end.
inline std::string mutated(std::string bytes, core::Random& random) {
  constexpr std::string_view kTelling = {"\x00\x01\x7f\x80\xff-9\n\t(,", 11};
  for (std::int64_t changes = 1 + random.below(3); changes > 0 && !bytes.empty(); --changes) {
    const std::int64_t size = std::ssize(bytes);
    const std::int64_t near = random.below(random.below(3) == 0 ? size : std::min<std::int64_t>(size, 256));
    const std::int64_t at = random.below(4) == 0 ? size - 1 - near : near;
    const std::int64_t how = random.below(16);
    if (how == 0) {
      bytes.resize(at);
    } else if (how == 1) {
      bytes.erase(at, 1 + random.below(8));
    } else if (how == 2) {
      const std::string piece = bytes.substr(random.below(size), 16);
      bytes.insert(at, piece);
    } else {
      bytes[at] = how < 8 ? kTelling[random.below(kTelling.size())] : static_cast<char>(random.next());
    }
  }
  return bytes;
}

/// Damages each file of a fixture in turn.
inline void check_mutations(const std::string& fixture, const std::function<void(const Path&)>& read) {
  // The compiler may have been given this file's name relative to the build folder.
  const Path source = core::own_executable().parent_path().parent_path() / __FILE__;
  const Scratch scratch;
  const Path folder = scratch / "copy";
  std::filesystem::copy(source.parent_path() / "../fixtures" / fixture, folder,
                        std::filesystem::copy_options::recursive);
  const char* const before = std::getenv("TMPDIR");
  const std::string temporary = before == nullptr ? "/tmp" : before;
  ::setenv("TMPDIR", scratch.path().c_str(), 1);
  INFO(fixture);
  CHECK_NOTHROW(read(folder));

  const std::int64_t tries = Environment::current().integer("GPUTRAIN_MUTATIONS", 1, INT32_MAX).value_or(150);
  std::int64_t refused = 0;
  for (const Path& file : std::vector<Path>(std::filesystem::recursive_directory_iterator(folder), {})) {
    if (!std::filesystem::is_regular_file(file)) continue;
    const std::string original = core::read_file(file);
    for (std::int64_t seed = 0; seed < tries; ++seed) {
      core::Random random(seed);
      std::filesystem::remove(file);
      core::OutputFile(file).write(mutated(original, random));
      try {
        read(folder);
      } catch (const InputError&) {
        ++refused;
      } catch (const std::exception& error) {
        FAIL_CHECK(file.filename() << " with seed " << seed << ": " << error.what());
      }
    }
    core::OutputFile(file).write(original);
  }
  ::setenv("TMPDIR", temporary.c_str(), 1);
  CHECK(refused > 0);
}

}  // namespace gputrain::testing
