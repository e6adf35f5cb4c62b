#include "gputrain/cluster/ticket_files.h"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <memory>
#include <sys/stat.h>
#include <unistd.h>

#include "gputrain/core/clock.h"
#include "gputrain/core/log.h"
#include "gputrain/core/random.h"
#include "gputrain/core/system_error.h"

namespace gputrain::cluster {

namespace {

constexpr const char* kTicketFolder = "/dev/shm/";

// Tickets reach as far as claims do, which is one network namespace.
std::string ticket_prefix() {
  struct stat network{};
  ::stat("/proc/self/ns/net", &network);
  return fmt::format("gputrain-ticket-{}-", network.st_ino);
}

off_t seconds_since_boot() {
  return std::chrono::duration_cast<std::chrono::seconds>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

bool set_lock(const core::Descriptor& file, short type, off_t start, off_t length) {
  struct flock range{.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
  return ::fcntl(file.get(), F_OFD_SETLK, &range) == 0;
}

std::optional<off_t> last_sign_of_life(const core::Descriptor& file) {
  struct flock range{.l_type = F_RDLCK, .l_whence = SEEK_SET};
  if (::fcntl(file.get(), F_OFD_GETLK, &range) != 0 || range.l_type != F_WRLCK) return std::nullopt;
  return range.l_start;
}

// Anyone may put anything there, such as a link or a pipe.
template <typename Visit>
void visit_ticket_files(const std::string& prefix, Visit visit) {
  const auto close = [](DIR* open) { ::closedir(open); };
  const std::unique_ptr<DIR, decltype(close)> folder(::opendir(kTicketFolder), close);
  while (const dirent* entry = folder ? ::readdir(folder.get()) : nullptr) {
    if (!std::string_view(entry->d_name).starts_with(prefix)) continue;
    const core::Descriptor file(
        ::openat(::dirfd(folder.get()), entry->d_name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
    struct stat facts{};
    if (file && ::fstat(file.get(), &facts) == 0 && S_ISREG(facts.st_mode)) visit(entry->d_name, file, facts);
  }
}

}  // namespace

TicketFile::TicketFile() : id_(ticket_prefix() + core::random_hex(8)) {
  visit_ticket_files("gputrain-ticket-", [](const std::string& id, const auto& file, const struct stat& facts) {
    // An empty one is about to be locked.
    if (facts.st_uid == ::geteuid() && facts.st_size > 0 && !last_sign_of_life(file))
      ::unlink((kTicketFolder + id).c_str());
  });
}

TicketFile::~TicketFile() {
  if (file_) ::unlink((kTicketFolder + id_).c_str());
}

bool TicketFile::create() {
  text_.clear();
  // Others may read it only when it is locked, or their own lock could come first.
  file_ = core::Descriptor(::open((kTicketFolder + id_).c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  return file_ && set_lock(file_, F_WRLCK, seconds_since_boot(), 0) && ::fchmod(file_.get(), 0644) == 0;
}

void TicketFile::post(const Ticket& ticket) {
  // systemd may clear a user's files from /dev/shm at logout.
  struct stat facts{};
  bool is_posted = (file_ && ::fstat(file_.get(), &facts) == 0 && facts.st_nlink > 0) || create();
  std::string text = text_of(ticket);
  text.resize(std::max(text.size(), text_.size()), ' ');  // so that one write replaces all
  if (is_posted && text != text_) is_posted = ::pwrite(file_.get(), text.data(), text.size(), 0) == std::ssize(text);
  if (is_posted) {
    text_ = text;
    set_lock(file_, F_UNLCK, 0, std::max<off_t>(seconds_since_boot(), 1));
  } else if (!std::exchange(has_warned_, true)) {
    core::log_warning(core::system_error(std::string("write a ticket for the GPU queue in ") + kTicketFolder).what(),
                      "other runs cannot see this one, so they may start before it; see `df /dev/shm`");
  }
}

std::vector<Ticket> TicketReader::read() {
  // More than any sweep queues. A flood of tickets then costs little, and hides nobody else's.
  constexpr int kMaxOfUser = 500;
  std::map<uid_t, int> counts;
  std::map<std::string, Parsed> before = std::exchange(parsed_, {});
  std::vector<Ticket> tickets;
  std::string text;
  visit_ticket_files(ticket_prefix(), [&](const std::string& id, const auto& file, const struct stat& facts) {
    const auto awake = last_sign_of_life(file);
    if (!awake || std::cmp_greater(facts.st_size, Ticket::kMaxBytes) || ++counts[facts.st_uid] > kMaxOfUser) return;
    text.resize(facts.st_size);
    text.resize(std::max<ssize_t>(::pread(file.get(), text.data(), text.size(), 0), 0));
    Parsed& parsed = parsed_[id] = std::move(before[id]);
    if (parsed.text != text) {
      // A read that meets a write may see a mixture, and the last ticket then stands for once.
      const auto fresh = parse_ticket(text);
      const bool may_be_torn = !fresh && parsed.ticket && !parsed.text.empty();
      parsed = may_be_torn ? Parsed{"", parsed.ticket} : Parsed{text, fresh};
    }
    if (!parsed.ticket) return;
    Ticket& ticket = tickets.emplace_back(*parsed.ticket);
    ticket.id = id;
    ticket.user = facts.st_uid;
    ticket.suspended = std::abs(seconds_since_boot() - *awake) >= kMaxTicketSilence;
  });
  return tickets;
}

}  // namespace gputrain::cluster
