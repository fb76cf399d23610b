#include "attention_grid/sparse.h"

#include <algorithm>

#include "backend/backend.h"
#include "core/check.h"
#include "plan/plan.h"
#include "problem/sparse/problem.h"

namespace attention_grid {
namespace {

constexpr DTypes kAnyDType = {DType::f32,     DType::f64, DType::bf16, DType::f16,
                              DType::boolean, DType::i32, DType::i64};

// Checks tensors in the layout [B, N, H, ...] against the B and H of the first one.
class TokenChecker : public Checker {
 public:
  TokenChecker(const char* op, const View& first) : Checker(op, first.device) {}

  Strided labels(const char* name, const View& view, DTypes dtypes, int64_t rows = Axis::kAny) {
    const Strided tensor = input(name, view, dtypes, {batch_, Axis::row("N", rows), heads_});
    adopt(name, view);
    return tensor;
  }

  Strided tokens(const char* name, const View& view, DTypes dtypes, int64_t width = Axis::kAny) {
    const Strided tensor =
        input(name, view, dtypes, {batch_, Axis::row("N"), heads_, Axis::column("D", width)});
    adopt(name, view);
    refuse_f64_on_cuda(name, view);
    return tensor;
  }

  Strided label_result(const char* name, const View& view, int64_t rows) const {
    return output(name, view, {DType::i64}, {batch_, Axis::row("N", rows), heads_});
  }

  Strided token_result(const char* name, const View& view, const View& like, int64_t rows) const {
    return output(name, view, {like.dtype},
                  {batch_, Axis::row("N", rows), heads_, Axis::column("D", like.shape[3])});
  }

  Strided counts(const char* name, const View& view) const {
    return input(name, view, kIntegers, {batch_, heads_});
  }

  Strided count_result(const char* name, const View& view) const {
    return output(name, view, {DType::i64}, {batch_, heads_});
  }

  Extents extents(int64_t rows, int64_t columns = 1) const {
    return {batch_.size, heads_.size, rows, columns};
  }

 private:
  void adopt(const char* name, const View& view) {
    if (*std::max_element(view.shape, view.shape + view.rank) > kMaxLength) {
      fail(name, "have no axis longer than " + std::to_string(kMaxLength), describe_shape(view));
    }
    batch_.size = view.shape[0];
    heads_.size = view.shape[2];
  }

  Axis batch_ = Axis::batch();
  Axis heads_ = Axis::head("H");
};

template <class Task>
void run(void (*sparse::Kernels::*op)(const Task&, Call&), const Task& task, const Checker& check,
         const Context& context) {
  if (check.shapes_only() || task.extents.batch == 0 || task.extents.heads == 0) return;
  Call call = Backend::begin(context, check.device());
  (Backend(call).kernels<sparse::Kernels>().*op)(task, call);
}

// On a device such an index selects zeros, as a negative one does.
void check_index(const sparse::Selection& t, const Checker& check) {
  for (int64_t b = 0; check.on_host() && b < t.extents.batch; ++b) {
    for (int64_t m = 0; m < t.count; ++m) {
      for (int64_t h = 0; h < t.extents.heads; ++h) {
        if (t.index.integer(b, h, m) < t.extents.rows) continue;
        check.fail("index", "be below N=" + std::to_string(t.extents.rows),
                   std::to_string(t.index.integer(b, h, m)));
      }
    }
  }
}

}  // namespace

void lsh_buckets(const View& projections, int64_t buckets, const View& ids,
                 const Context& context) {
  TokenChecker check("lsh_buckets", projections);
  sparse::Hashing task;
  task.buckets = check.within("buckets", buckets, 1, kMaxLength);
  task.projections = check.tokens("projections", projections, kFloats, (buckets + 1) / 2);
  task.ids = check.label_result("ids", ids, projections.shape[1]);
  task.extents = check.extents(projections.shape[1], projections.shape[3]);
  run(&sparse::Kernels::hash, task, check, context);
}

void compaction_index(const View& keep, const View& index, const View& counts,
                      const Context& context) {
  TokenChecker check("compaction_index", keep);
  sparse::Ordering task;
  task.keep = check.labels("keep", keep, kBoolean);
  task.index = check.label_result("index", index, keep.shape[1]);
  task.counts = check.count_result("counts", counts);
  task.extents = check.extents(keep.shape[1]);
  run(&sparse::Kernels::order, task, check, context);
}

void pad_index(const View& index, const View& counts, int64_t pad, const View& out,
               const Context& context) {
  TokenChecker check("pad_index", index);
  sparse::Padding task;
  task.index = check.labels("index", index, kIntegers);
  task.counts = check.counts("counts", counts);
  task.out = check.label_result("out", out, index.shape[1]);
  task.extents = check.extents(index.shape[1]);
  task.pad = pad;
  run(&sparse::Kernels::pad, task, check, context);
}

void sort_buckets(const View& ids, const View& sorted_ids, const View& index,
                  const Context& context) {
  TokenChecker check("sort_buckets", ids);
  sparse::Ordering task;
  task.ids = check.labels("ids", ids, kIntegers);
  task.sorted_ids = check.label_result("sorted_ids", sorted_ids, ids.shape[1]);
  task.index = check.label_result("index", index, ids.shape[1]);
  task.extents = check.extents(ids.shape[1]);
  run(&sparse::Kernels::order, task, check, context);
}

void gather_tokens(const View& x, const View& index, const View& out, const Context& context) {
  TokenChecker check("gather_tokens", x);
  sparse::Selection task;
  task.all = check.tokens("x", x, kAnyDType);
  task.index = check.labels("index", index, kIntegers);
  task.selected = check.token_result("out", out, x, index.shape[1]);
  task.extents = check.extents(x.shape[1], x.shape[3]);
  task.count = static_cast<int32_t>(index.shape[1]);
  check_index(task, check);
  run(&sparse::Kernels::gather, task, check, context);
}

void gather_tokens_backward(const View& index, const View& grad_out, const View& grad_x,
                            const Context& context) {
  TokenChecker check("gather_tokens_backward", grad_out);
  sparse::Selection task;
  task.selected = check.tokens("grad_out", grad_out, kFloats);
  task.index = check.labels("index", index, kIntegers, grad_out.shape[1]);
  task.all = check.token_result("grad_x", grad_x, grad_out, Axis::kAny);
  task.extents = check.extents(check.within("the length of grad_x", grad_x.shape[1], 0, kMaxLength),
                               grad_x.shape[3]);
  task.count = static_cast<int32_t>(index.shape[1]);
  check_index(task, check);
  run(&sparse::Kernels::scatter_sums, task, check, context);
}

void merge_positions(const View& q_positions, const View& k_positions, bool keys_first,
                     const Timeline& timeline, const Context& context) {
  TokenChecker check("merge_positions", q_positions);
  sparse::Merging task;
  task.q_positions = check.labels("q_positions", q_positions, kIntegers);
  task.k_positions = check.labels("k_positions", k_positions, kIntegers);
  const int32_t slots = check.within("Nq + Nk of q_positions and k_positions",
                                     q_positions.shape[1] + k_positions.shape[1], 0, kMaxLength);
  task.queries = check.label_result("queries", timeline.queries, slots);
  task.keys = check.label_result("keys", timeline.keys, slots);
  task.slots = check.label_result("slots", timeline.slots, q_positions.shape[1]);
  task.extents = check.extents(slots);
  task.query_count = static_cast<int32_t>(q_positions.shape[1]);
  task.keys_first = keys_first;
  run(&sparse::Kernels::merge, task, check, context);
}

}  // namespace attention_grid
