#include "support/visibility.h"

#include <algorithm>
#include <map>
#include <sstream>

namespace attention_grid::test {
namespace {

class RuleMaker {
 public:
  RuleMaker(const Sizes& sizes, Random& random) : sizes_(sizes), random_(random) {}

  Visibility causal() {
    return {patterns::causal(), [](const Pair& p) { return p.key <= p.position; }};
  }

  Visibility window() {
    const int left = random_.chance(0.1) ? random_.between(-9, 0) : distance();
    const int right = random_.pick({0, 0, distance(), distance(), random_.between(-9, 0)});
    return {patterns::window(left, right), [=](const Pair& p) {
              return p.position - left <= p.key && p.key <= p.position + right;
            }};
  }

  Visibility prefix() {
    const Tensor lengths = integers({batch()}, [&] { return random_.between(0, sizes_.keys + 2); });
    if (random_.chance(0.5)) {
      const int length = distance();
      return {patterns::prefix(length), [=](const Pair& p) { return p.key < length; }};
    }
    return {patterns::prefix(lengths), [=](const Pair& p) {
              return p.key < lengths.get({0, 0, 0, p.b});
            }};
  }

  Visibility padding() {
    Tensor mask = flags({batch(), sizes_.keys}, random_.pick({0.1, 0.7, 0.97}));
    if (random_.chance(0.6)) {
      const int left = random_.pick({0, random_.between(0, sizes_.keys / 2)});
      const int right = random_.between(0, sizes_.keys / 2);
      mask.fill([&](const Index& i) { return left * i[2] <= i[3] && i[3] + right < sizes_.keys; });
    }
    return {patterns::padding(mask), [=](const Pair& p) { return at(mask, p, p.key) != 0; }};
  }

  Visibility documents() {
    const int style = random_.between(0, 2);
    const double turnover = random_.pick({0.01, 0.05, 0.4});
    int id = 0;
    const Tensor ids = integers({batch(), sizes_.keys}, [&] {
      if (random_.chance(turnover)) id = style == 0 ? id + 1 : random_.between(-3, 3);
      return style == 2 ? id * 700'000'001 : id;
    });
    return {patterns::documents(ids), [=, keys = sizes_.keys](const Pair& p) {
              return 0 <= p.position && p.position < keys &&
                     at(ids, p, p.position) == at(ids, p, p.key);
            }};
  }

  Visibility packed() {
    const int count = random_.between(1, 6);
    int offset = 0;
    const Tensor offsets = integers({batch(), count}, [] { return 0; });
    offsets.fill([&](const Index& i) {
      if (i[3] == 0) return offset = std::min(sizes_.keys, random_.pick({0, 0, 3}));
      return offset = std::min(sizes_.keys, offset + random_.between(0, 3 * sizes_.keys / count));
    });
    return {patterns::packed(offsets), [=](const Pair& p) {
              for (int s = 0; s + 1 < count; ++s) {
                if (at(offsets, p, s) <= std::min(p.position, p.key) &&
                    std::max(p.position, p.key) < at(offsets, p, s + 1)) {
                  return true;
                }
              }
              return false;
            }};
  }

  Visibility intervals() {
    const int reach = distance();
    const bool scattered = random_.chance(0.5);
    const auto bounds = [&](int side) {
      return integers({batch(), heads(), sizes_.queries}, [] { return 0; })
          .fill([&](const Index& i) {
            return scattered ? random_.between(-9, sizes_.keys + 9)
                             : i[3] / 50 * 50 + side * (reach + i[1] + 7 * i[2]);
          });
    };
    const Tensor begin = bounds(-1);
    const Tensor end = bounds(1);
    return {
        patterns::intervals(begin, end), [=](const Pair& p) {
          return begin.get({0, p.b, p.h, p.row}) <= p.key && p.key < end.get({0, p.b, p.h, p.row});
        }};
  }

  Visibility global() {
    const Tensor is_global = flags({batch(), sizes_.keys}, random_.pick({0.005, 0.03, 0.4}));
    return {patterns::global_tokens(is_global), [=, keys = sizes_.keys](const Pair& p) {
              return (0 <= p.position && p.position < keys && at(is_global, p, p.position) != 0) ||
                     at(is_global, p, p.key) != 0;
            }};
  }

  Visibility buckets() {
    const int count = random_.pick({1, 2, 5, 40});
    const auto id = [&] { return random_.between(0, count); };
    const Tensor q_ids = integers({batch(), heads(), sizes_.queries}, id);
    const Tensor k_ids = integers({batch(), heads(), sizes_.keys}, id);
    return {patterns::buckets(q_ids, k_ids), [=](const Pair& p) {
              return q_ids.get({0, p.b, p.h, p.row}) == k_ids.get({0, p.b, p.h, p.key});
            }};
  }

  Visibility keep() {
    const Tensor q_keep = flags({batch(), heads(), sizes_.queries}, random_.pick({0.3, 0.8, 1.0}));
    const Tensor k_keep = flags({batch(), heads(), sizes_.keys}, random_.pick({0.05, 0.6, 1.0}));
    return {patterns::keep(q_keep, k_keep), [=](const Pair& p) {
              return q_keep.get({0, p.b, p.h, p.row}) * k_keep.get({0, p.b, p.h, p.key}) != 0;
            }};
  }

  Visibility dilated() { return dilated_branches(1); }
  Visibility branches() { return dilated_branches(random_.between(2, 3)); }

  Visibility blocks() {
    const int size = random_.pick({1, 7, 16, 64, 64, 100, 128});
    const int side = (std::max(sizes_.queries, sizes_.keys) + size - 1) / size;
    const Tensor layout = flags({batch(), heads(), side, side}, random_.pick({0.2, 0.6}));
    return {
        patterns::blocks(layout, size), [=](const Pair& p) {
          return p.position >= 0 && layout.get({p.b, p.h, p.position / size, p.key / size}) != 0;
        }};
  }

  Visibility selected() {
    const int size = random_.pick({1, 1, 1, 3, 16, 40, 64, 200});
    const int count = (sizes_.keys + size - 1) / size;
    const int choices = random_.between(0, 1 + count / random_.pick({2, 20}));
    const Tensor indices = integers({batch(), heads(), sizes_.queries, choices},
                                    [&] { return random_.between(-1, count - 1); });
    return {patterns::selected(indices, size), [=](const Pair& p) {
              const int block = p.key / size;
              for (int i = 0; i < choices; ++i) {
                if (indices.get({p.b, p.h, p.row, i}) == block) return true;
              }
              return false;
            }};
  }

  Visibility neighborhood() {
    if (sizes_.keys == 0) return {};
    std::vector<GridAxis> axes;
    for (int left = sizes_.keys, count = random_.between(1, 3); count > 0; --count) {
      int size = count == 1 ? left : random_.between(1, std::min(left, 20));
      while (left % size != 0) --size;
      left /= size;
      const int kernel = random_.between(1, std::min(size, 9));
      const int stride = random_.pick({1, random_.between(1, kernel)});
      const int dilation = random_.pick({1, random_.between(1, size / kernel)});
      axes.push_back({size, kernel, stride, dilation, random_.chance(0.3)});
    }
    return {patterns::neighborhood(axes), [=, keys = sizes_.keys](const Pair& p) {
              bool near = 0 <= p.position && p.position < keys;
              int64_t inner = keys;
              for (const GridAxis& axis : axes) {
                inner /= axis.size;
                near = near &&
                       is_near(axis, p.position / inner % axis.size, p.key / inner % axis.size);
              }
              return near;
            }};
  }

  Visibility mask() {
    const Tensor mask = random_mask(sizes_, layout(), random_);
    return {patterns::from_mask(mask), [=](const Pair& p) {
              return mask.get({p.b, p.h, p.row, p.key}) != 0;
            }};
  }

 private:
  static double at(const Tensor& tensor, const Pair& p, int token) {
    return tensor.get({0, 0, p.b, token});
  }

  static bool is_near(const GridAxis& axis, int64_t query, int64_t key) {
    const auto [size, k, s, d, causal] = axis;
    if (query % d != key % d) return false;
    const int64_t length = (size - 1 - query % d) / d + 1;
    const int64_t i = query / d;
    const int64_t j = key / d;
    if (causal) return j <= i && std::min(i / s * s + s - 1, length - 1) - j < k;
    const int64_t start =
        std::clamp<int64_t>(std::min(i / s * s + s / 2, length - 1) - k / 2, 0, length - k);
    return start <= j && j < start + k;
  }

  int batch() { return random_.pick({1, sizes_.batch, sizes_.batch}); }
  int heads() { return random_.pick({1, sizes_.heads}); }
  int distance() { return random_.between(0, random_.pick({4, 40, sizes_.keys})); }

  Layout layout() {
    return random_.pick({Layout::contiguous, Layout::contiguous, Layout::transposed,
                         Layout::stepped, Layout::odd_offset});
  }

  Tensor flags(const Shape& shape, double share) {
    return Tensor(DType::boolean, shape, layout()).fill([&](const Index&) {
      return random_.chance(share);
    });
  }

  Tensor integers(const Shape& shape, const std::function<int()>& next) {
    const Layout order = layout();
    return Tensor(random_.pick({DType::i32, DType::i64}), shape, order).fill([&](const Index&) {
      return next();
    });
  }

  Visibility dilated_branches(int count) {
    std::vector<int64_t> segments;
    std::vector<int64_t> rates;
    for (int branch = 0; branch < count; ++branch) {
      segments.push_back(random_.pick({4, 13, 64, 150, 1000}));
      rates.push_back(random_.pick({1, 2, 2, 3, 5}));
    }
    const Tensor origins = random_.chance(0.5) ? Tensor() : integers({batch()}, [&] {
      return random_.between(0, sizes_.keys / 3);
    });
    return {patterns::dilated(segments, rates, origins), [=](const Pair& p) {
              const int origin = origins ? static_cast<int>(origins.get({0, 0, 0, p.b})) : 0;
              const int i = p.position - origin;
              const int j = p.key - origin;
              int holders = 0;
              for (int branch = 0; branch < count && i >= 0 && j >= 0; ++branch) {
                const int64_t w = segments[branch];
                const int64_t r = rates[branch];
                holders += i / w == j / w && i % w % r == p.h % r && j % w % r == p.h % r ? 1 : 0;
              }
              return holders;
            }};
  }

  const Sizes& sizes_;
  Random& random_;
};

const std::map<std::string, Visibility (RuleMaker::*)()>& makers() {
  static const std::map<std::string, Visibility (RuleMaker::*)()> by_name = {
      {"causal", &RuleMaker::causal},       {"window", &RuleMaker::window},
      {"prefix", &RuleMaker::prefix},       {"padding", &RuleMaker::padding},
      {"documents", &RuleMaker::documents}, {"packed", &RuleMaker::packed},
      {"intervals", &RuleMaker::intervals}, {"global", &RuleMaker::global},
      {"buckets", &RuleMaker::buckets},     {"keep", &RuleMaker::keep},
      {"dilated", &RuleMaker::dilated},     {"branches", &RuleMaker::branches},
      {"blocks", &RuleMaker::blocks},       {"mask", &RuleMaker::mask},
      {"selected", &RuleMaker::selected},   {"neighborhood", &RuleMaker::neighborhood}};
  return by_name;
}

std::string formula_of(int rules, bool united, Random& random) {
  if (rules == 1) {
    const int index = random.between(0, static_cast<int>(makers().size()) - 1);
    const std::string name = std::next(makers().begin(), index)->first;
    return united && name == "branches" ? "window" : name;
  }
  const bool unites = random.chance(0.45);
  const int left = random.between(1, rules - 1);
  const std::string first = formula_of(left, united || unites, random);
  return first + " " + formula_of(rules - left, united || unites, random) + (unites ? " |" : " &");
}

}  // namespace

Visibility make_visibility(const std::string& formula, const Sizes& sizes, Random& random) {
  RuleMaker maker(sizes, random);
  std::vector<Visibility> stack;
  std::istringstream words(formula);
  for (std::string word; words >> word;) {
    if (word != "&" && word != "|") {
      stack.push_back((maker.*makers().at(word))());
      continue;
    }
    const Visibility b = stack.at(stack.size() - 1);
    const Visibility a = stack.at(stack.size() - 2);
    stack.pop_back();
    if (word == "&") {
      stack.back() = {a.pattern & b.pattern,
                      [=](const Pair& p) { return a.count(p) * b.count(p); }};
    } else {
      stack.back() = {a.pattern | b.pattern,
                      [=](const Pair& p) { return a.count(p) | b.count(p); }};
    }
  }
  return stack.empty() ? Visibility() : stack.back();
}

std::string random_formula(int rules, Random& random) { return formula_of(rules, false, random); }

Tensor random_mask(const Sizes& sizes, Layout layout, Random& random) {
  Shape shape = {random.pick({1, sizes.batch}), random.pick({1, 1, sizes.heads}),
                 random.chance(0.15) ? 1 : sizes.queries, random.chance(0.1) ? 1 : sizes.keys};
  if (shape[0] == 1 && shape[1] == 1 && random.chance(0.5)) shape = {shape[2], shape[3]};
  const int style = random.between(0, 3);
  const int reach = random.between(1, sizes.keys + 1);
  const double share = random.pick({0.02, 0.5, 0.98});
  return Tensor(DType::boolean, shape, layout).fill([&](const Index& i) {
    const int64_t behind = i[2] + sizes.keys - sizes.queries - i[3];
    if (style == 0) return 0 <= behind && behind <= reach + i[0] + i[1];
    if (style == 1) return (i[0] + i[1] + i[2] / 70 + i[3] / 80) % 2 == 0;
    return random.chance(share);
  });
}

}  // namespace attention_grid::test
