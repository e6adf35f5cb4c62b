#include "gputrain/datasets/download.h"

#include <fmt/format.h>
#include <thread>
#include <unistd.h>

#include "gputrain/core/log.h"
#include "gputrain/core/process.h"
#include "gputrain/core/random.h"
#include "gputrain/core/text.h"

namespace gputrain::datasets {

namespace {

constexpr int kMaxAttempts = 10;
constexpr int kCurlCannotResume = 33;
constexpr int kCurlCannotWrite = 23;
/// More than anything in the catalogue, and than any page.
constexpr std::uintmax_t kLargestOfUnknownSize = 4'000'000'000;

std::uintmax_t size_of(const Path& file) {
  std::error_code absent;
  const std::uintmax_t size = std::filesystem::file_size(file, absent);
  return absent ? 0 : size;
}

std::string without_password(std::string url) {
  const std::size_t host = url.find("//") + 2;
  const std::size_t at = url.rfind('@', url.find('/', host));
  return at == std::string::npos || at < host ? url : url.erase(host, at + 1 - host);
}

std::string digest_of(const Path& file, const std::string& algorithm, const Environment& environment) {
  const Path tool = core::require_tool(algorithm + "sum", environment);
  const core::CommandResult result =
      core::run_command({tool, "--zero", "--", file}, environment, std::chrono::hours(1));
  if (result.code != 0) throw Error("cannot verify " + file.string(), std::string(core::trim(result.errors)));
  return result.output;
}

/// Git puts the length before the content. The files that it holds itself are small.
std::string git_digest_of(const Path& file, const Environment& environment) {
  const Path blob = std::filesystem::temp_directory_path() / ("gputrain-blob-" + core::random_hex(8));
  core::replace_file(blob, fmt::format("blob {}{}{}", size_of(file), '\0', core::read_file(file)),
                     core::Durability::cached);
  std::string digest = digest_of(blob, "sha1", environment);
  core::try_remove(blob);
  return digest;
}

std::string curl_setting(const std::string& name, const std::string& value) {
  return fmt::format("{} = \"{}\"\n", name, core::replace_all(core::replace_all(value, "\\", "\\\\"), "\"", "\\\""));
}

/// The address and the token go through standard input, where other users cannot read them. The output is the headers,
/// and then a line with the status.
core::CommandResult run_curl(const Download& download, const Path& file, const Environment& environment) {
  core::Pipe settings;
  core::try_write(
      settings.write.get(),
      curl_setting("url", download.url) +
          (download.token.empty() ? "" : curl_setting("header", "Authorization: Bearer " + download.token)));
  settings.write = {};
  const core::Pipe output;
  const core::Pipe errors;
  // The limit also applies to the page that redirects, or that says why not.
  const std::uintmax_t limit = std::max(download.size, kLargestOfUnknownSize);
  const Command options = core::words_of(
      "--config - --silent --show-error --fail --location --globoff --connect-timeout 10 --speed-limit 1 "
      "--speed-time 120 --continue-at - --dump-header - --write-out \\n%{http_code}");
  core::Process curl(
      core::concatenated(
          {core::require_tool("curl", environment), "--max-filesize", std::to_string(limit), "--output", file},
          options),
      environment, {.input = settings.read.get(), .output = output.write.get(), .errors = errors.write.get()});
  const std::string of_size = download.size == 0 ? "" : " of " + core::format_bytes(static_cast<double>(download.size));
  core::CommandResult result;
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    const std::optional<int> code = curl.poll();
    core::read_available(output.read.get(), result.output);
    core::read_available(errors.read.get(), result.errors);
    if (code) {
      core::clear_transient();
      result.code = *code;
      // A .curlrc can make curl repeat its request.
      if (!download.token.empty()) result.errors = core::replace_all(result.errors, download.token, "...");
      return result;
    }
    if (::isatty(STDERR_FILENO) == 0) continue;
    core::log_transient(
        fmt::format("{:.60}: {}{}", download.file(), core::format_bytes(static_cast<double>(size_of(file))), of_size));
  }
}

[[noreturn]] void fail_download(const Download& download, const Path& file, const core::CommandResult& result) {
  if (result.code == kCurlCannotWrite) {
    throw Error("cannot write " + file.string(), "free some space, or set GPUTRAIN_CACHE", Error::Kind::permanent);
  }
  const std::string message =
      fmt::format("cannot download {}: {:.300}", without_password(download.url), core::trim(result.errors));
  const std::string remedy =
      "fetch on a machine that reaches the internet, such as a login node, or set https_proxy or " +
      download.mirror_variable + "; what has arrived is kept";
  const auto status = core::parse_integer(result.output.substr(result.output.rfind('\n') + 1)).value_or(0);
  if (status == 401 || status == 403 || status == 404) throw Refusal({message, remedy}, static_cast<int>(status));
  throw Error(message, remedy);
}

}  // namespace

bool is_verified(const Download& download, const Path& file, const Environment& environment) {
  if (size_of(file) == 0 || (download.size != 0 && size_of(file) != download.size)) return false;
  return (download.algorithm == "git-sha1" ? git_digest_of(file, environment)
                                           : digest_of(file, download.algorithm, environment))
      .starts_with(download.digest);
}

void obtain(const Download& download, const Path& file, const Environment& environment) {
  const std::string source = without_password(download.url);
  for (int attempt = 1; !is_verified(download, file, environment); ++attempt) {
    if (download.size != 0 && size_of(file) >= download.size) core::try_remove(file);
    const std::uintmax_t before = size_of(file);
    core::log_notice(fmt::format("{} {}", before == 0 ? "downloading" : "resuming", source));
    const core::CommandResult result = run_curl(download, file, environment);
    if (result.code == 0 && is_verified(download, file, environment)) return;
    if (result.code == 0 || result.code == kCurlCannotResume) {
      core::try_remove(file);
      if (before > 0 && attempt < kMaxAttempts) continue;
      throw Error(fmt::format("{} does not have the {} sum {}", source, download.algorithm, download.digest),
                  "the server or a proxy sent another file: try again, or set " + download.mirror_variable);
    }
    if (result.code == kCurlCannotWrite || size_of(file) == before || attempt >= kMaxAttempts) {
      fail_download(download, file, result);
    }
  }
}

Page read_page(const Download& download, const Path& scratch, const Environment& environment) {
  core::try_remove(scratch);
  const core::CommandResult result = run_curl(download, scratch, environment);
  Page page{result.output, core::try_read_file(scratch).value_or("")};
  core::try_remove(scratch);
  if (result.code != 0) fail_download(download, scratch, result);
  return page;
}

core::FileLock lock_for_fetch(const Path& lock_file, const std::string& name, Seconds patience) {
  core::make_directories(lock_file.parent_path());
  if (core::FileLock::is_held(lock_file)) core::log_notice("waiting for another fetch of " + name);
  auto lock = core::FileLock::acquire(lock_file, patience);
  if (!lock) {
    throw Error(fmt::format("another process has been fetching {} for {}", name, core::format_duration(patience)),
                "wait for it, or end it");
  }
  return std::move(*lock);
}

}  // namespace gputrain::datasets
