// hierarchical::Ops for one policy.
#pragma once

#include "core/scratch.h"
#include "hierarchical/tables.h"
#include "hierarchical/transfers.h"

namespace attention_grid::hierarchical {

template <class Policy>
class OpsOn final : public Ops {
 public:
  void prepare(const Layout& layout, Call& call) const override {
    const Pyramid& pyramid = layout.pyramid;
    Policy policy(call);
    policy.for_each(1, layout.tables, 100, FindOrigin{layout});
    with_real(layout.means.dtype, [&]<class Real>() {
      for (int32_t level = 0; level < pyramid.levels; ++level) {
        policy.for_each(layout.tables, pyramid.size(level), 100, CountLevel<Real>{layout, level});
      }
      policy.for_each(layout.tables, pyramid.slots, 300, WriteBias<Real>{layout});
      policy.for_each(layout.tables, layout.queries, 300, WriteSpans<Real>{layout, false});
      if (layout.token_spans)
        policy.for_each(layout.tables, pyramid.length, 300, WriteSpans<Real>{layout, true});
      if (layout.token_bias)
        policy.for_each(layout.tables, pyramid.length, 50, WriteTokenBias<Real>{layout});
    });
  }

  void pool(const Layout& layout, const Transfer& transfer, Call& call) const override {
    move(layout, transfer, call, [&]<class M>(const M& mover, const auto& for_each) {
      for (int32_t level = 1; level < layout.pyramid.levels; ++level) {
        for_each(layout.pyramid.size(level), PoolLevel<M>{mover, level});
      }
      for_each(layout.pyramid.slots, FillSlot<M>{mover});
    });
  }

  void spread(const Layout& layout, const Transfer& transfer, Call& call) const override {
    move(layout, transfer, call, [&]<class M>(const M& mover, const auto& for_each) {
      for (int32_t level = layout.pyramid.levels - 1; level >= 0; --level) {
        for_each(layout.pyramid.size(level), SpreadLevel<M>{mover, level});
      }
    });
  }

  void share(const Layout& layout, int32_t heads, const Strided& stats, double unit,
             const Strided& weights, Call& call) const override {
    with_real(stats.dtype, [&]<class Real>() {
      for (int32_t level = layout.pyramid.levels - 1; level >= 0; --level) {
        Policy(call).for_each(
            layout.batch * heads, layout.pyramid.size(level), 500,
            ShareLevel<Real>{layout, level, heads, stats, static_cast<Real>(unit), weights});
      }
    });
  }

  void negative_dots(const Strided& a, const Strided& b, Extents extents, const Strided& dots,
                     Call& call) const override {
    with_dtype(a.dtype, [&]<DType kDType>() {
      Policy(call).for_each(extents.batch * extents.heads, extents.rows, 1000,
                            NegativeDot<kDType>{a, b, extents, dots});
    });
  }

 private:
  template <class Function>
  static void with_real(DType dtype, const Function& function) {
    if (dtype == DType::f64) return function.template operator()<double>();
    function.template operator()<float>();
  }

  template <class Steps>
  static void move(const Layout& layout, const Transfer& transfer, Call& call, const Steps& steps) {
    if (transfer.width == 0) return;
    const Call::Scope scope(call);
    const Pyramid& pyramid = layout.pyramid;
    const bool in_place = !pyramid.causal && transfer.slots.dtype == transfer.weights.dtype;
    const Strided nodes =
        in_place ? transfer.slots
                 : allocate_tensor(transfer.weights.dtype,
                                   {layout.batch, transfer.heads,
                                    pyramid.nodes() - pyramid.starts[1], transfer.width},
                                   call);
    with_dtype(transfer.tokens.dtype, [&]<DType kDType>() {
      const Mover<kDType, Policy::kOnHost> mover{layout, transfer, nodes};
      steps(mover, [&](int64_t rows, const auto& body) {
        Policy(call).for_each(layout.batch * transfer.heads, mover.columns(rows), 1000, body);
      });
    });
  }
};

}  // namespace attention_grid::hierarchical
