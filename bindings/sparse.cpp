#include "attention_grid/sparse.h"

#include <array>

#include "module.h"
#include "reader.h"
#include "torch.h"

namespace attention_grid::python {
namespace {

using Views = std::array<View, 3>;

using Names = std::array<const char*, 2>;

Views read_views(const char* op, const nb::tuple& items, Names names = {"a result", "a result"}) {
  Reader reader(op, items);
  return {reader.tensor(names[0]), reader.tensor(names[1]), reader.tensor("a result")};
}

// Each of these ops has at most two tensors, one integer option and three results.
template <class Op>
void define(nb::module_& module, const char* name, Names names, const char* option_name, Op op) {
  module.def(
      name, [=](const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& results) {
        const Views in = read_views(name, tensors, names);
        const Views out = read_views(name, results);
        const std::int64_t option = option_name ? Reader(name, options).integer(option_name) : 0;
        launch(in[0].device, [&](const Context& context) { op(in, option, out, context); });
      });
}

void gather_backward(const nb::tuple& tensors, const nb::tuple& /*options*/,
                     const nb::tuple& /*results*/, const nb::tuple& upstream,
                     const nb::tuple& gradients) {
  constexpr const char* kOp = "gather_tokens_backward";
  const View index = read_views(kOp, tensors, {"x", "index"})[1];
  const View grad_out = read_views(kOp, upstream)[0];
  const View grad_x = read_views(kOp, gradients)[0];
  launch(grad_out.device,
         [&](const Context& context) { gather_tokens_backward(index, grad_out, grad_x, context); });
}

}  // namespace

void bind_sparse(nb::module_& module) {
  define(module, "lsh_buckets", {"projections"}, "num_buckets",
         [](auto& in, auto buckets, auto& out, auto& context) {
           lsh_buckets(in[0], buckets, out[0], context);
         });
  define(module, "compaction_index", {"keep"}, nullptr,
         [](auto& in, auto, auto& out, auto& context) {
           compaction_index(in[0], out[0], out[1], context);
         });
  define(module, "pad_index", {"index", "counts"}, "pad_idx",
         [](auto& in, auto pad, auto& out, auto& context) {
           pad_index(in[0], in[1], pad, out[0], context);
         });
  define(module, "sort_buckets", {"ids"}, nullptr, [](auto& in, auto, auto& out, auto& context) {
    sort_buckets(in[0], out[0], out[1], context);
  });
  define(module, "merge_positions", {"q_positions", "k_positions"}, "keys_first",
         [](auto& in, auto keys_first, auto& out, auto& context) {
           merge_positions(in[0], in[1], keys_first != 0, {out[0], out[1], out[2]}, context);
         });
  define(module, "gather_tokens", {"x", "index"}, nullptr,
         [](auto& in, auto, auto& out, auto& context) {
           gather_tokens(in[0], in[1], out[0], context);
         });
  module.def("gather_tokens_backward", &gather_backward);
}

}  // namespace attention_grid::python
