#include "attention_grid/routing.h"

#include "module.h"
#include "op.h"

namespace attention_grid::python {
namespace {

/// soft_top_k has the first two options only.
Router read_router(const char* op, const Items& tensor_items, const Items& option_items) {
  Reader tensors(op, tensor_items);
  Reader options(op, option_items);
  const SoftTopK weighing = {tensors.tensor("scores"), tensors.tensor("mask"), options.number("k"),
                             options.number("epsilon")};
  if (options.remaining() == 0) return {weighing};
  return {weighing, options.integer("take"), options.integer("run"), options.integer("queries")};
}

void weigh(const Items& tensors, const Items& options, const Items& results) {
  const SoftTopK inputs = read_router("soft_top_k", tensors, options).weighing;
  const View weights = Reader("soft_top_k", results).tensor("weights");
  launch(tensors, inputs.scores.device,
         [&](const Context& context) { soft_top_k(inputs, weights, context); });
}

void choose(const Items& tensors, const Items& options, const Items& result_items) {
  const Router router = read_router("route", tensors, options);
  Reader results("route", result_items);
  const Routes routes = {results.tensor("weights"), results.tensor("indices"),
                         results.tensor("runs")};
  launch(tensors, router.weighing.scores.device,
         [&](const Context& context) { route(router, routes, context); });
}

template <bool kChooses>
void backward(const Items& tensors, const Items& options, const Items& /*results*/,
              const Items& upstream, const Items& gradients) {
  const char* op = kChooses ? "route" : "soft_top_k";
  const Router router = read_router(op, tensors, options);
  const View weights = Reader(op, upstream).tensor("grad_weights");
  const View scores = Reader(op, gradients).tensor("grad_scores");
  launch(tensors, scores.device, [&](const Context& context) {
    if (kChooses) return route_backward(router, weights, scores, context);
    soft_top_k_backward(router.weighing, weights, scores, context);
  });
}

}  // namespace

void bind_routing(nb::module_& module) {
  define(module, "soft_top_k", &weigh);
  define(module, "soft_top_k_backward", &backward<false>);
  define(module, "route", &choose);
  define(module, "route_backward", &backward<true>);
}

}  // namespace attention_grid::python
