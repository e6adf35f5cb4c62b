#pragma once

#include <c10/util/ScopeExit.h>
#include <cstdio>
#include <unistd.h>

#include "ranks.h"

/// What `work` writes to standard error.
inline std::string errors_of(const std::function<void()>& work) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::tmpfile(), std::fclose);
  {
    const auto restore = c10::make_scope_exit([before = ::dup(STDERR_FILENO)] {
      ::dup2(before, STDERR_FILENO);
      ::close(before);
    });
    ::dup2(::fileno(file.get()), STDERR_FILENO);
    work();
  }
  std::string text(::lseek(::fileno(file.get()), 0, SEEK_END), ' ');
  REQUIRE(::pread(::fileno(file.get()), text.data(), text.size(), 0) == std::ssize(text));
  return text;
}

/// Whether rank 0 has said it. The others say nothing.
inline bool says(const std::string& text, const std::string& words) {
  return group().rank() != 0 || text.find(words) != std::string::npos;
}
