#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "gputrain/cluster/nvml.h"
#include "gputrain/core/environment.h"
#include "gputrain/core/error.h"
#include "gputrain/core/files.h"

namespace gputrain::cluster {

struct GpuRequest {
  static constexpr int kAll = -1;
  /// How many free GPUs to take. Without it: all of CUDA_VISIBLE_DEVICES, or else one if there is any.
  std::optional<int> count;
  /// Particular GPUs, by nvidia-smi's numbers.
  std::vector<int> devices;
  /// Take named GPUs even if they are in use.
  bool force = false;
};

struct GpuChoice {
  /// The new CUDA_VISIBLE_DEVICES: inherited entries as they were, and otherwise UUIDs.
  std::vector<std::string> entries;
  /// The card of each entry, where it is known.
  std::vector<std::optional<Gpu>> cards;
  /// How many GPUs the machine has, for sharing out its CPUs.
  int machine_gpus = 0;
  /// Keep other launchers off these GPUs until the workers show up in the driver's process list.
  std::vector<core::Descriptor> claims;
};

/// The GPUs exist, but others have them just now.
class GpusBusy : public InputError {
 public:
  using InputError::InputError;
};

/// The card that an entry of CUDA_VISIBLE_DEVICES means, or null if that cannot be told.
const Gpu* card_of(const std::string& entry, const std::vector<Gpu>& gpus, const Environment& environment);

/// The UUIDs of the GPUs that launchers hold, anyone's. Looking does not get in the way of one that is taking a GPU.
std::set<std::string> claimed_gpus();
inline constexpr const char* kClaimedByOther = "is claimed by another gputrain run";

/// Whether the request is for particular GPUs, and not for any that are free.
bool names_gpus(const GpuRequest& request, const Environment& environment);

/// This machine's GPUs, or none without touching the driver if the request needs none.
std::vector<Gpu> list_gpus_for(const GpuRequest& request, const Environment& environment);

/// A request needs `count` of `cards`, which are UUIDs.
struct GpuDemand {
  std::vector<std::string> cards;
  int count = 1;
};
GpuDemand demand_of(const GpuRequest& request, const std::vector<Gpu>& gpus, const Environment& environment);

/// Chooses among `gpus` outside Slurm, never widening the inherited list. `barred` says, by UUID, why some must not be
/// taken although they may be free.
GpuChoice choose_gpus(const GpuRequest& request, const std::vector<Gpu>& gpus, const Environment& environment,
                      const std::map<std::string, std::string>& barred = {});
/// The same among this machine's GPUs.
GpuChoice choose_gpus(const GpuRequest& request, const Environment& environment);

}  // namespace gputrain::cluster
