#pragma once

#include "gputrain/language/memory.h"
#include "request.h"

namespace gputrain::app {

language::MemoryTerms memory_terms(const FinetuneRequest& request, const TrainerOptions& options,
                                   const language::DecoderConfig& config, std::int64_t lora_rank, int ranks);

/// Says what each GPU needs, and how to make it fit this machine's cards and the usual ones.
void report_memory(const language::DecoderConfig& config, const language::MemoryTerms& terms, bool as_json);

/// Warns if the run is not expected to fit the card.
void warn_if_too_large(const language::DecoderConfig& config, const language::MemoryTerms& terms,
                       const std::string& card, double bytes);

}  // namespace gputrain::app
