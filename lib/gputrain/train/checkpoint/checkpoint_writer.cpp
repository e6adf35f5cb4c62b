#include "gputrain/train/checkpoint/checkpoint_writer.h"

#include "gputrain/core/log.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/runs/checkpoints.h"

namespace gputrain::train {

namespace {

// A loss can still be finite when the weights no longer are.
bool has_blown_up(const Snapshot& snapshot, const std::string& name, const torch::Tensor& tensor) {
  // One pass with no temporary. A buffer, such as an attention mask, may hold infinities on purpose.
  if (!tensor.is_floating_point() || std::isfinite(tensor.sum().item<double>())) return false;
  const bool is_parameter = std::ranges::count(snapshot.parameters, name) > 0;
  return (is_parameter ? ~tensor.isfinite() : tensor.isnan()).any().item<bool>();
}

}  // namespace

CheckpointWriter::CheckpointWriter(runs::RunDirectory run, int keep, comm::Channel& channel)
    : run_(std::move(run)), keep_(keep), channel_(channel) {
  if (!std::filesystem::exists(run_.best_weights())) return;
  // The file carries its own step and score, so the two can never disagree.
  try {
    const models::Metadata facts = models::read_tensors(run_.best_weights()).metadata;
    best_score_ = std::stod(facts.at("score"));
    best_step_ = std::stoll(facts.at("step"));
    if (facts.contains("score_of")) best_metric_ = facts.at("score_of");
  } catch (const std::exception&) {
    core::log_warning(run_.best_weights().string() +
                      " is damaged or is not this run's, and the next evaluation replaces it");
  }
}

CheckpointWriter::~CheckpointWriter() {
  if (last_.valid()) last_.wait();
}

void CheckpointWriter::wait() {
  if (last_.valid()) last_.get();
}

void CheckpointWriter::check() {
  if (last_.valid() && last_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) last_.get();
}

void CheckpointWriter::then(std::function<void()> work) {
  last_ = std::async(std::launch::async, [before = std::move(last_), work = std::move(work)]() mutable {
    if (before.valid()) before.get();
    work();
  });
}

Path CheckpointWriter::weights_of(std::int64_t step) const {
  return run_.checkpoints() / runs::checkpoint_name(step) / "model.safetensors";
}

void CheckpointWriter::write_checkpoint(const Snapshot& snapshot, std::int64_t step, const Json& state,
                                        std::optional<runs::Losses> losses) {
  const core::Stopwatch timer;
  const auto fetch = [&](const models::Tensors* file, const std::string& name) {
    torch::Tensor tensor = snapshot.shares ? snapshot.shares->fetch(file->at(name)) : file->at(name);
    if (file != &snapshot.model || !has_blown_up(snapshot, name, tensor)) return tensor;
    throw NotFinite(fmt::format("{} is not finite at step {}, so that step is not saved", name, step),
                    losses ? losses->first : NAN);
  };
  const Path partial = runs::begin_checkpoint(run_);
  try {
    Json files;
    for (const auto& [name, tensors] : {std::pair("model.safetensors", &snapshot.model),
                                        {"optimizer.safetensors", &snapshot.optimizer},
                                        {"state.safetensors", &snapshot.state}}) {
      core::OutputFile file(partial / name);
      formats::Checksum checksum;
      std::size_t bytes = 0;
      const models::Metadata metadata = tensors == &snapshot.model ? snapshot.metadata : models::Metadata();
      const auto sink = [&](std::string_view piece) {
        checksum.add(piece);
        file.write(piece);
        bytes += piece.size();
        channel_.note_progress();
      };
      models::write_tensors(*tensors, metadata, sink, std::bind_front(fetch, tensors));
      file.sync();
      files[name] = {{"bytes", bytes}, {"xxh128", checksum.hex()}};
    }
    runs::commit_checkpoint(run_, partial, step, state, losses, files);
  } catch (const NotFinite&) {
    core::try_remove(partial);
    throw;
  } catch (const Error& error) {
    core::try_remove(partial);
    throw Error(fmt::format("step {} is not saved, and the earlier checkpoints are kept: {}", step, error.what()),
                error.remedy(), error.kind());
  }
  runs::prune_checkpoints(run_, keep_, best_step_);
  run_.update_status([&](runs::Status& status) { status.save_seconds = timer.elapsed().count(); });
}

void CheckpointWriter::save(Snapshot snapshot, std::int64_t step, Json state, std::optional<runs::Losses> losses) {
  if (snapshot.shares) {
    wait();
    snapshot.complete();
    return write_checkpoint(snapshot, step, state, losses);
  }
  then([this, snapshot = std::make_shared<Snapshot>(std::move(snapshot)), step, state = std::move(state), losses] {
    snapshot->complete();
    write_checkpoint(*snapshot, step, state, losses);
  });
}

void CheckpointWriter::offer_as_best(std::int64_t step, double score, const std::string& metric) {
  if (std::exchange(best_metric_, metric) != metric) best_score_ = -HUGE_VAL;
  if (!(score > best_score_)) return;
  best_score_ = score;
  then([this, step, score, metric] {
    models::TensorFile best = models::read_tensors(weights_of(step));
    best.metadata["step"] = std::to_string(step);
    best.metadata["score"] = fmt::format("{}", score);
    if (!metric.empty()) best.metadata["score_of"] = metric;
    run_.require_writer();
    core::replace_file(run_.best_weights(), [&](core::OutputFile& file) {
      models::write_tensors(best.tensors, best.metadata, [&](std::string_view piece) { file.write(piece); });
    });
    best_step_ = step;
  });
}

void CheckpointWriter::finish(std::int64_t step) {
  wait();
  run_.require_writer();
  if (std::filesystem::exists(run_.final_weights()) &&
      formats::checksum_of_file(run_.final_weights()) == formats::checksum_of_file(weights_of(step)))
    return;
  core::copy_whole_file(weights_of(step), run_.final_weights());
}

}  // namespace gputrain::train
