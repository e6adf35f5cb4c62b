#include "gputrain/core/process.h"

#include <array>
#include <cstring>
#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

#include "gputrain/core/installation.h"
#include "gputrain/core/system_error.h"
#include "gputrain/core/text.h"

namespace gputrain::core {

namespace {

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> assignments(const Environment& environment) {
  std::vector<std::string> variables;
  for (const auto& [name, value] : environment.variables()) variables.push_back(fmt::format("{}={}", name, value));
  return variables;
}

// Runs between fork and exec, where only async-signal-safe calls are allowed.
void prepare_child(const SpawnOptions& options, pid_t parent) {
  if (options.own_session) {
    ::setsid();
    if (options.input >= 0) ::ioctl(options.input, TIOCSCTTY, 0);
  } else if (options.own_group) {
    ::setpgid(0, 0);
  }
  ::prctl(PR_SET_PDEATHSIG, options.orphan_signal);
  if (::getppid() != parent) ::_exit(kExitFailed);
  if (options.input >= 0) ::dup2(options.input, STDIN_FILENO);
  if (options.output >= 0) ::dup2(options.output, STDOUT_FILENO);
  if (options.errors >= 0) ::dup2(options.errors, STDERR_FILENO);
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
}

bool is_program(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0;
}

}  // namespace

Process::Process(const Command& command, const Environment& environment, const SpawnOptions& options)
    : own_group_(options.own_group), end_group_(options.end_group) {
  const Path program = require_program(command.at(0), environment);
  std::vector<std::string> words = command;
  std::vector<std::string> variables = assignments(environment);
  const auto argv = pointers_to(words);
  const auto envp = pointers_to(variables);

  Pipe report;  // closed by a successful exec; carries errno otherwise
  const pid_t parent = ::getpid();
  pid_ = ::fork();
  if (pid_ < 0) throw system_error("start " + command[0]);
  if (pid_ == 0) {
    prepare_child(options, parent);
    ::execvpe(program.c_str(), argv.data(), envp.data());
    const int code = errno;
    ::_exit(::write(report.write.get(), &code, sizeof code) < 0 ? kExitFailed : kExitBadInput);
  }
  report.write = {};
  ::fcntl(report.read.get(), F_SETFL, 0);
  int code = 0;
  if (TEMP_FAILURE_RETRY(::read(report.read.get(), &code, sizeof code)) > 0) {
    ::waitpid(pid_, nullptr, 0);
    throw system_error("start " + command[0], code);
  }
}

Process::~Process() {
  signal(SIGKILL);
  // A process stuck on a dead file server ignores KILL, and must not hold us too.
  for (const Stopwatch waited; !poll() && waited.elapsed() < Seconds(2);) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Process::signal(int number) const {
  if (!code_) ::kill(own_group_ && number == SIGKILL ? -pid_ : pid_, number);
}

std::optional<int> Process::poll() {
  siginfo_t info{};
  if (code_ || ::waitid(P_PID, static_cast<id_t>(pid_), &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) {
    return code_;
  }
  if (end_group_) signal(SIGKILL);  // before the child is reaped, while its group's number cannot be anyone else's
  ::waitpid(pid_, nullptr, 0);
  code_ = info.si_code == CLD_EXITED ? info.si_status : kKilledBySignal + info.si_status;
  return code_;
}

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw system_error("create a pipe");
  read = Descriptor(ends[0]);
  write = Descriptor(ends[1]);
  ::fcntl(read.get(), F_SETFL, O_NONBLOCK);
}

bool read_available(int fd, std::string& into) {
  std::array<char, 16384> buffer;
  // Bounded, so that a writer that never pauses cannot keep the caller from its other duties.
  for (int round = 0; round < 64; ++round) {
    const ssize_t count = ::read(fd, buffer.data(), buffer.size());
    if (count <= 0) return count < 0 && (errno == EAGAIN || errno == EINTR);
    into.append(buffer.data(), static_cast<std::size_t>(count));
  }
  return true;
}

CommandResult run_command(const Command& command, const Environment& environment, Seconds limit,
                          const std::atomic<bool>* cancel) {
  const Descriptor nothing(::open("/dev/null", O_RDONLY | O_CLOEXEC));
  Pipe output;
  Pipe errors;
  Process process(command, environment,
                  {.input = nothing.get(), .output = output.write.get(), .errors = errors.write.get()});
  output.write = {};
  errors.write = {};
  std::array<pollfd, 2> streams{{{output.read.get(), POLLIN, 0}, {errors.read.get(), POLLIN, 0}}};
  CommandResult result;
  for (AwakeClock clock; clock.now() < limit && (cancel == nullptr || !*cancel);) {
    const auto code = process.poll();
    if (!read_available(output.read.get(), result.output)) streams[0].fd = -1;
    if (!read_available(errors.read.get(), result.errors)) streams[1].fd = -1;
    if (code) {
      result.code = *code;
      return result;
    }
    ::poll(streams.data(), streams.size(), streams[0].fd < 0 && streams[1].fd < 0 ? 1 : 50);
  }
  throw Error(fmt::format("{} did not finish within {}", command[0], format_duration(limit)),
              "check that it works by hand: " + shell_join(command));
}

void exec_command(const Command& command, const Environment& environment) {
  std::vector<std::string> words = command;
  std::vector<std::string> variables = assignments(environment);
  ::execve(require_program(command.at(0), environment).c_str(), pointers_to(words).data(),
           pointers_to(variables).data());
  throw system_error("start " + command[0]);
}

std::optional<Path> find_program(const std::string& name, const Environment& environment) {
  if (name.find('/') != std::string::npos) return is_program(name) ? std::optional<Path>(name) : std::nullopt;
  for (const std::string& folder : split(environment.get("PATH").value_or("/usr/bin:/bin"), ':')) {
    Path candidate = Path(folder.empty() ? "." : folder) / name;
    if (is_program(candidate)) return candidate;
  }
  return std::nullopt;
}

Path require_program(const std::string& name, const Environment& environment) {
  if (auto found = find_program(name, environment)) return *found;
  if (is_program(name)) throw InputError(fmt::format("'{}' is not on PATH", name), "write ./" + name);
  if (::access(name.c_str(), F_OK) == 0) {
    throw InputError(fmt::format("'{}' is not an executable file", name),
                     name.ends_with(".py") ? "write: python " + name : "make it one with chmod +x");
  }
  if ((name == "gputrain-train" || name == "gputrain-finetune") && !is_program(own_executable().parent_path() / name)) {
    throw InputError(fmt::format("cannot find the program '{}', since only the launcher is installed, as by pip", name),
                     "run your own script, or get the trainer with `./dev install PREFIX` in a checkout of gputrain");
  }
  throw InputError(fmt::format("cannot find the program '{}'", name),
                   "check its spelling, or load the module that has it");
}

std::optional<Path> find_tool(const std::string& name, const Environment& environment) {
  const Path ours = tool_folder() / name;
  return ours.is_absolute() && is_program(ours) ? ours : find_program(name, environment);
}

Path require_tool(const std::string& name, const Environment& environment) {
  if (auto found = find_tool(name, environment)) return *found;
  throw InputError(fmt::format("this needs {}, which is not on PATH", name), "install it, or load its module");
}

Command own_command() {
  Command words = split(read_file("/proc/self/cmdline"), '\0');
  if (!words.empty()) words.pop_back();
  return words;
}

std::string describe_exit(int code) {
  if (code <= kKilledBySignal || code >= kKilledBySignal + NSIG) return fmt::format("exited with code {}", code);
  return fmt::format("was killed by signal {} ({})", code - kKilledBySignal, ::strsignal(code - kKilledBySignal));
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

Path own_executable() { return std::filesystem::read_symlink("/proc/self/exe"); }

}  // namespace gputrain::core
