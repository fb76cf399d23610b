// The backward pass for blocks of keys that go to the queries which have selected them.
#pragma once

#include "backend/cpu/attention/selected_backward.h"

namespace attention_grid::cpu::AG_TARGET {

/// A wave is one chunk of each chain. Its blocks own the gradients of k and v, and the second loop
/// divides the queries.
class BlockBackward {
 public:
  /// `team` has a Gradient of job_panels() panels for each worker.
  BlockBackward(const Problem& problem, const Gradients& gradients, bool adds, Call& call,
                Gradient* team, int workers);

  /// One worker needs no waves.
  void run(int worker, const SelectedChain& chain) const;

  /// The chains must have no gradient of a bias.
  void share(const SelectedChain* chains, int64_t count) const;

 private:
  void run_wave(const SelectedChain* chains, int64_t count, int64_t wave, Tile terms) const;
  void run_jobs(int worker, const SelectedChain& chain, const HeadGroup& head_group, Span slots,
                KvSplit split) const;
  void add_terms(const HeadGroup& head_group, Span slots, Tile terms) const;
  void write_queries(const HeadGroup& head_group, Span rows) const;

  const Problem& p_;
  const Gradients& g_;
  Call& call_;
  Gradient* team_;
  int workers_;
  HeadGroups head_groups_;
  int64_t chunks_;         // Of a chain, over all its head groups.
  int64_t chunk_members_;  // Of its block_slots().
  KvSplit leads_;          // A query's lead starts its gradient,
  KvSplit blocks_;         // and its other slots add to that.
};

}  // namespace attention_grid::cpu::AG_TARGET
