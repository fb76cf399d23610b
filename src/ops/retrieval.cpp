// Landmark attention over each query's best blocks.
//
// Ordinary attention gives every entry (see Entries) the output of its block. Merging these, with
// the logit of a block's landmark in place of its log-sum-exp, is then the landmark formula.
#include "ops/retrieval.h"

#include <vector>

#include "backend/backend.h"
#include "core/scratch.h"
#include "plan/order.h"
#include "problem/landmark/retrieval.h"
#include "problem/merge/problem.h"

namespace attention_grid::landmark {
namespace {

/// Rows `first`, `first + step`, and so on.
Strided every(int32_t step, int32_t first, Strided x) {
  x.data = static_cast<char*>(x.data) + first * x.row * size_of(x.dtype);
  x.row *= step;
  return x;
}

class Retrieval {
 public:
  Retrieval(const LandmarkProblem& problem, int32_t top_k, Call& call)
      : p_(problem),
        call_(call),
        backend_(call),
        engine_(backend_.kernels<AttentionKernels>(problem.q.dtype)),
        accumulator_(accumulator_dtype(problem.q.dtype)),
        entries_{problem, {top_k}, {}, {}, nullptr},
        logits_(allocate(choices_per_head(), 1, accumulator_)) {
    entries_.choices = {top_k, call.allocate<int32_t>(heads() * p_.plan.queries * top_k),
                        logits_.data};
    backend_.kernels<LandmarkKernels>(p_.q.dtype).choose_blocks(p_, entries_.choices, call);
  }

  void forward() {
    // Sorted entries share tiles, but a tile reads all keys between its first block and its last.
    const bool few = int64_t{entries_.per_head()} * p_.period < 4 * int64_t{p_.plan.keys} &&
                     int64_t{entries_.per_head()} * p_.heads <= kMaxLength;
    Problem blocks = over_blocks(!few);
    engine_.forward(few ? as_heads(blocks) : blocks, call_);
    const std::vector<MergePart> outputs = parts(blocks.out, logits_, blocks.lse);
    backend_.kernels<MergeKernels>().forward(merge_of(outputs), {p_.out, {}, {}}, {}, call_);
  }

  /// Repeats the forward pass, which spares the memory of every entry's output between the two.
  void backward(const Gradients& gradients) {
    Problem blocks = over_blocks(true);
    blocks.stats = allocate(entries_.per_head(), 2, accumulator_);
    engine_.forward(blocks, call_);

    Gradients of_blocks = gradients;
    of_blocks.q = allocate(entries_.per_head(), p_.head_dim, p_.q.dtype);
    of_blocks.out = allocate(entries_.per_head(), p_.value_dim, p_.q.dtype);
    of_blocks.lse = allocate(entries_.per_head(), 1, accumulator_);
    backend_.zero(of_blocks.lse, {p_.batch, p_.heads, entries_.per_head(), 1});
    const Strided of_logits = allocate(choices_per_head(), 1, accumulator_);
    const std::vector<MergePart> outputs = parts(blocks.out, logits_, blocks.lse);
    backend_.kernels<MergeKernels>().backward(merge_of(outputs), {gradients.out, {}, {}},
                                              parts(of_blocks.out, of_logits, of_blocks.lse).data(),
                                              call_);
    engine_.backward(blocks, of_blocks, call_);
    backend_.kernels<LayoutKernels>().gather_gradients(entries_, of_blocks.q, of_logits.data,
                                                       gradients, call_);
  }

 private:
  int64_t heads() const { return p_.batch * p_.heads; }
  int64_t choices_per_head() const { return int64_t{p_.plan.queries} * entries_.choices.top_k; }

  Strided allocate(int64_t rows, int64_t columns, DType dtype) const {
    return allocate_tensor(dtype, {p_.batch, p_.heads, rows, columns}, call_);
  }

  /// The attention of each entry over its block.
  Problem over_blocks(bool sorted) {
    const int32_t count = entries_.per_head();
    entries_.q = allocate(count, p_.head_dim, p_.q.dtype);
    entries_.spans = call_.allocate<RowSpans>(heads() * count);
    if (sorted) entries_.by_block = allocate_sorted(heads(), count, true, call_);
    backend_.kernels<LayoutKernels>().list_entries(entries_, call_);

    Problem blocks = static_cast<const Problem&>(p_);
    blocks.plan.queries = count;
    blocks.plan.spans = {entries_.spans, int64_t{p_.heads} * count, count};
    if (sorted)
      blocks.plan.query_rows = {entries_.by_block.columns, int64_t{p_.heads} * count, count};
    blocks.q = entries_.q;
    blocks.out = allocate(count, p_.value_dim, p_.q.dtype);
    blocks.lse = allocate(count, 1, accumulator_);
    blocks.stats = {};
    return blocks;
  }

  /// The same problem with each entry as a head of one query, which reads its block and no more.
  static Problem as_heads(Problem blocks) {
    blocks.heads *= blocks.plan.queries;
    blocks.plan.queries = 1;
    blocks.plan.spans.head = 1;
    for (Strided* x : {&blocks.q, &blocks.out, &blocks.lse}) x->head = x->row;
    return blocks;
  }

  std::vector<MergePart> parts(const Strided& out, const Strided& logits,
                               const Strided& lse) const {
    const int32_t top_k = entries_.choices.top_k;
    std::vector<MergePart> result(top_k + 1);
    for (int32_t t = 0; t <= top_k; ++t) {
      result[t].out = every(top_k + 1, t, out);
      result[t].row_max = t < top_k ? every(top_k, t, logits) : every(top_k + 1, t, lse);
    }
    return result;
  }

  Merge merge_of(const std::vector<MergePart>& outputs) const {
    return {
        outputs.data(), entries_.per_query(), {p_.batch, p_.heads, p_.plan.queries, p_.value_dim}};
  }

  const LandmarkProblem& p_;
  Call& call_;
  Backend backend_;
  AttentionKernels engine_;
  DType accumulator_;
  Entries entries_;
  Strided logits_;
};

Strided from_head(int32_t first, Strided x) {
  if (x) x.data = static_cast<char*>(x.data) + first * x.head * size_of(x.dtype);
  return x;
}

/// Calls `work(problem, gradients)` for runs of KV heads. The CPU takes few at a time, so that the
/// entries of one run reuse the memory of the last and stay in cache.
template <class Work>
void by_heads(const LandmarkProblem& p, int32_t top_k, const Gradients& g, Call& call,
              const Work& work) {
  constexpr int64_t kEntries = 1 << 14;
  const int64_t per_head = p.batch * p.group() * p.plan.queries * (top_k + 1);
  const int32_t step =
      call.on_host() ? static_cast<int32_t>(ceil_div(kEntries, per_head)) : p.kv_heads;
  for (int32_t first = 0; first < p.kv_heads; first += step) {
    LandmarkProblem part = p;
    Gradients of_part = g;
    part.kv_heads = lesser(step, p.kv_heads - first);
    part.heads = part.kv_heads * p.group();
    for (Strided* x : {&part.kv.k, &part.kv.v, &of_part.k, &of_part.v}) *x = from_head(first, *x);
    for (Strided* x : {&part.q, &part.out, &of_part.q, &of_part.out}) {
      *x = from_head(first * p.group(), *x);
    }
    const Call::Scope scope(call);
    work(part, of_part);
  }
}

}  // namespace

void retrieve(const LandmarkProblem& problem, int32_t top_k, Call& call) {
  by_heads(problem, top_k, {}, call, [&](const LandmarkProblem& part, const Gradients& /*none*/) {
    Retrieval(part, top_k, call).forward();
  });
}

void retrieve_backward(const LandmarkProblem& problem, int32_t top_k, const Gradients& gradients,
                       Call& call) {
  by_heads(problem, top_k, gradients, call,
           [&](const LandmarkProblem& part, const Gradients& of_part) {
             Retrieval(part, top_k, call).backward(of_part);
           });
}

}  // namespace attention_grid::landmark
