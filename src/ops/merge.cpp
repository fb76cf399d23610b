#include "attention_grid/merge.h"

#include <vector>

#include "attention_grid/tangent.h"
#include "backend/backend.h"
#include "core/check.h"
#include "plan/plan.h"
#include "problem/merge/tangent.h"

namespace attention_grid {
namespace {

// Checks tensors against the first part.
class PartReader {
 public:
  PartReader(const char* op, std::span<const AttentionPart> parts)
      : check_(op, parts.empty() ? Device{} : parts[0].out.device) {
    check_.within("the number of parts", std::ssize(parts), 1, kMaxLength);
    const View& first = parts[0].out;
    check_.input("each of outputs", first, kFloats,
                 {Axis::batch(), Axis::head("H"), Axis::row("N"), Axis::column("Dv")});
    dtype_ = first.dtype;
    extents_ = {first.shape[0], first.shape[1], first.shape[2], first.shape[3]};
    for (const AttentionPart& part : parts) {
      parts_.push_back(read(&Checker::input, "each of outputs", "each of lses", part));
    }
  }

  using Access = Strided (Checker::*)(const char*, const View&, DTypes, Axes) const;

  MergePart read(Access access, const char* out_name, const char* lse_name,
                 const AttentionPart& part, bool lse_is_optional = false,
                 bool out_is_optional = false) const {
    const Axis batch = Axis::batch(extents_.batch);
    const Axis heads = Axis::head("H", extents_.heads);
    const Axis rows = Axis::row("N", extents_.rows);
    MergePart result;
    if (part.out || !out_is_optional) {
      result.out = (check_.*access)(out_name, part.out, {dtype_},
                                    {batch, heads, rows, Axis::column("Dv", extents_.columns)});
    }
    if (part.lse || !lse_is_optional) {
      result.row_max =
          (check_.*access)(lse_name, part.lse, {accumulator_dtype(dtype_)}, {batch, heads, rows});
    }
    return result;
  }

  MergePart read_upstream(const AttentionPart& gradient) const {
    return read(&Checker::input, "the gradient of out", "the gradient of lse", gradient, true);
  }

  std::vector<MergePart> read_gradients(std::span<const AttentionPart> gradients) const {
    if (gradients.size() != parts_.size()) {
      check_.fail("part_gradients", "have one entry for each of the parts",
                  std::to_string(gradients.size()));
    }
    std::vector<MergePart> results;
    results.reserve(parts_.size());
    for (const AttentionPart& part : gradients) {
      results.push_back(
          read(&Checker::output, "each gradient of outputs", "each gradient of lses", part));
    }
    return results;
  }

  /// For up to `most` directions. The result points into this object.
  MergeTangent read_directions(std::span<const AttentionPart> along, std::size_t most) {
    if (!check_.on_host()) check_.fail("each of outputs", "be on cpu", "another device");
    if (along.size() != parts_.size() && along.size() != most * parts_.size()) {
      check_.fail("along", "have one entry for each part and direction",
                  std::to_string(along.size()));
    }
    for (const AttentionPart& part : along) {
      along_.push_back(read(&Checker::input, "each tangent of outputs", "each tangent of lses",
                            part, true, true));
    }
    return {merge(), along_.data(), static_cast<int>(along.size() / parts_.size())};
  }

  const Checker& check() const { return check_; }
  Merge merge() const { return {parts_.data(), static_cast<int32_t>(parts_.size()), extents_}; }

 private:
  Checker check_;
  DType dtype_;
  Extents extents_;
  std::vector<MergePart> parts_;
  std::vector<MergePart> along_;
};

}  // namespace

void merge_attention(std::span<const AttentionPart> parts, const AttentionPart& merged,
                     const Context& context) {
  const PartReader reader("merge_attention", parts);
  const MergePart result = reader.read(&Checker::output, "out", "lse", merged, true);
  if (reader.check().shapes_only()) return;
  Call call = Backend::begin(context, reader.check().device());
  Backend(call).kernels<MergeKernels>().forward(reader.merge(), {result.out, {}, {}},
                                                result.row_max, call);
}

void merge_attention_backward(std::span<const AttentionPart> parts,
                              const AttentionPart& merged_gradient,
                              std::span<const AttentionPart> part_gradients,
                              const Context& context) {
  const PartReader reader("merge_attention_backward", parts);
  const MergePart gradient = reader.read_upstream(merged_gradient);
  const std::vector<MergePart> results = reader.read_gradients(part_gradients);
  Call call = Backend::begin(context, reader.check().device());
  Backend(call).kernels<MergeKernels>().backward(reader.merge(), gradient, results.data(), call);
}

void merge_attention_tangent(std::span<const AttentionPart> parts,
                             std::span<const AttentionPart> along, const AttentionPart& tangents,
                             const Context& context) {
  PartReader reader("merge_attention_tangent", parts);
  const MergeTangent problem = reader.read_directions(along, 2);
  const MergePart result =
      reader.read(&Checker::output, "the tangent of out", "the tangent of lse", tangents, true);
  Call call = Backend::begin(context, reader.check().device());
  cpu::kernels<MergeTangentKernels>().forward(problem, result, call);
}

void merge_attention_backward_tangent(std::span<const AttentionPart> parts,
                                      std::span<const AttentionPart> along,
                                      const AttentionPart& merged_gradient,
                                      std::span<const AttentionPart> part_gradients,
                                      const Context& context) {
  PartReader reader("merge_attention_backward_tangent", parts);
  const MergeTangent problem = reader.read_directions(along, 1);
  const MergePart gradient = reader.read_upstream(merged_gradient);
  const std::vector<MergePart> results = reader.read_gradients(part_gradients);
  Call call = Backend::begin(context, reader.check().device());
  cpu::kernels<MergeTangentKernels>().backward(problem, gradient, results.data(), call);
}

}  // namespace attention_grid
