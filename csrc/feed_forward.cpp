#include "feed_forward.h"

#include <algorithm>
#include <cmath>
#include <new>

namespace leadout {
namespace {

// Beyond so many rows, a pass of their own over the experts is a small part of the work.
constexpr int kMostDeferringRows = 256;

}  // namespace

void Mlp::place(uint8_t* weights) {
  for (Matrix* matrix : {&gate, &up, &down}) {
    matrix->data = borrowed(weights);
    weights += matrix->bytes();
  }
}

void Router::choose(float* logits, int* experts, float* weights) const {
  const int count = matrix.outputs;
  if (softcap > 0) {
    for (int e = 0; e < count; ++e) logits[e] = softcap * std::tanh(logits[e] / softcap);
  }
  if (sigmoid) {
    for (int e = 0; e < count; ++e) logits[e] = 1 / (1 + std::exp(-logits[e]));
  } else {
    const float peak = *std::max_element(logits, logits + count);
    float total = 0;
    for (int e = 0; e < count; ++e) total += logits[e] = std::exp(logits[e] - peak);
    for (int e = 0; e < count; ++e) logits[e] /= total;
  }
  // Insertion into the best so far, with `weights` holding their scores. It yields distinct
  // experts even for NaNs.
  for (int e = 0; e < count; ++e) {
    const float score = logits[e] + (selection_bias.empty() ? 0 : selection_bias[e]);
    if (e >= top_k && !(score > weights[top_k - 1])) continue;
    int place = std::min(e, top_k - 1);
    for (; place > 0 && score > weights[place - 1]; --place) {
      weights[place] = weights[place - 1];
      experts[place] = experts[place - 1];
    }
    weights[place] = score;
    experts[place] = e;
  }
  float total = 0;
  for (int i = 0; i < top_k; ++i) total += weights[i] = logits[experts[i]];
  const float factor = normalize ? scale / std::max(total, 1e-30f) : scale;
  for (int i = 0; i < top_k; ++i) weights[i] *= factor;
}

FeedForward::FeedForward(std::shared_ptr<Runtime> runtime, Norm norm, std::optional<Router> router,
                         std::vector<Mlp> experts, std::optional<Mlp> shared, float output_scale,
                         std::shared_ptr<ExpertStore> store, int first_stored)
    : runtime_(std::move(runtime)),
      norm_(std::move(norm)),
      router_(std::move(router)),
      mlps_(std::move(experts)),
      experts_(int(mlps_.size())),
      output_scale_(output_scale),
      store_(std::move(store)),
      first_stored_(first_stored) {
  if (shared) mlps_.push_back(*shared);
  require(!mlps_.empty() && int(norm_.weight.size()) == width(), "the norm does not fit the MLP");
  require(router_ ? router_->matrix.outputs == experts_ && router_->matrix.inputs == width() &&
                        router_->top_k > 0 && router_->top_k <= experts_
                  : experts_ == 0,
          "the router does not fit the experts");
  if (router_ && router_->shared_gate) {
    require(router_->shared_gate->outputs == 1 && router_->shared_gate->inputs == width(),
            "the shared MLP's gate does not fit");
  }
  for (const auto& [gate, up, down] : mlps_) {
    require(gate.inputs == width() && up.inputs == width() && down.outputs == width() &&
                gate.outputs == down.inputs && up.outputs == down.inputs,
            "the matrices of an MLP do not fit each other");
  }
  for (int e = 0; store_ && e < experts_; ++e) {
    require(first_stored >= 0 && first_stored + e < store_->size() &&
                mlps_[e].bytes() <= store_->bytes_of(first_stored + e),
            "an expert does not fit the store");
  }
}

void FeedForward::run(float* hidden, const Round& round) {
  runtime_->workspace.reset();
  const std::span<Group> groups = route(hidden, round.rows);
  if (store_) return run_stored(groups, hidden, round.rows);
  gather(hidden, round.rows, groups);
  expand(groups);
  contract(groups, hidden);
}

// A pass of its own over each missing expert would slow a decode by a twentieth, so the pages are
// summed while the products have them in the cache. If a sum is wrong, the layer's result is thrown
// away, and it runs again with every expert checked, and restored, as it is read.
void FeedForward::run_stored(std::span<Group> groups, float* hidden, int rows) {
  Workspace& workspace = runtime_->workspace;
  const size_t routed = groups.size() - (mlps_.size() - experts_);
  int* ids = workspace.take<int>(routed);
  for (size_t g = 0; g < routed; ++g) {
    ids[g] = first_stored_ + int(groups[g].mlp - mlps_.data());
    store_->routed_rows[ids[g]] += groups[g].count;
  }
  if (rows <= kMostDeferringRows) {
    const size_t values = size_t(rows) * width();
    float* before = workspace.take<float>(values);
    std::copy_n(hidden, values, before);
    const Workspace::Mark mark = workspace.mark();
    if (run_lent(groups, {ids, routed}, hidden, rows, true)) return;
    std::copy_n(before, values, hidden);
    workspace.rewind(mark);
  }
  run_lent(groups, {ids, routed}, hidden, rows, false);
}

// Experts are expanded as they come, those at hand first. They are contracted in order, as ever.
bool FeedForward::run_lent(std::span<Group> groups, std::span<const int> ids, float* hidden,
                           int rows, bool defers_checks) {
  Workspace& workspace = runtime_->workspace;
  const size_t routed = ids.size();
  ExpertStore::Loan loan(*store_, ids, defers_checks);
  gather(hidden, rows, groups);

  Group* arrivals = workspace.take<Group>(groups.size());
  bool* expanded = workspace.take<bool>(groups.size());
  std::fill_n(expanded, groups.size(), false);
  uint32_t* sums = workspace.take<uint32_t>(routed);
  std::fill_n(sums, routed, 0);
  const Workspace::Mark mark = workspace.mark();
  for (size_t done = 0; done < groups.size(); workspace.rewind(mark)) {
    size_t arrived = 0, end = done;
    for (size_t g = done; g < groups.size(); ++g) {
      if (expanded[g]) continue;
      if (g < routed) {
        uint8_t* weights = loan.find(ids[g]);
        if (!weights) continue;
        groups[g].mlp->place(weights);
        groups[g].sum = loan.is_unchecked(ids[g]) ? sums + g : nullptr;
      }
      new (arrivals + arrived++) Group(groups[g]);
      expanded[g] = true;
    }
    while (end < groups.size() && expanded[end]) ++end;
    if (arrived) expand({arrivals, arrived});
    if (end > done) contract(groups.subspan(done, end - done), hidden);
    for (; done < end; ++done) {
      if (done < routed && !loan.give_back(ids[done], sums[done])) return false;
    }
    if (!arrived) loan.await(ids[done]);
  }
  return true;
}

// It takes the pages that begin in these outputs, so an expert's products take each page once.
void FeedForward::Group::add_pages(const Kernels& kernels, const Matrix& matrix, int column,
                                   int columns) const {
  if (!sum) return;
  const uint8_t* pages = mlp->gate.from(0);
  const auto page = [&](int at) {
    return divide_up(size_t(matrix.from(at) - pages), kDiskPageBytes);
  };
  __atomic_fetch_add(sum, kernels.checksum(pages, page(column), page(column + columns)),
                     __ATOMIC_RELAXED);
}

// Groups come in the order of their MLPs, so each row's results are added in an order that
// depends on that row alone.
std::span<FeedForward::Group> FeedForward::route(const float* hidden, int rows) {
  Workspace& workspace = runtime_->workspace;
  Group* groups = workspace.take<Group>(mlps_.size());
  size_t used = 0;
  const auto open = [&](Mlp& mlp, int capacity) {
    return new (groups + used++)
        Group{&mlp, 0,      workspace.take<int>(capacity), workspace.take<float>(capacity), {}, {},
              {},   nullptr};
  };
  const auto join = [](Group* group, int row, float weight) {
    group->rows[group->count] = row;
    group->weights[group->count++] = weight;
  };

  float* shared_logits = nullptr;
  if (router_) {
    const int top_k = router_->top_k, stride = router_->matrix.padded_outputs();
    float* logits = workspace.take<float>(size_t(rows) * stride);
    int* chosen = workspace.take<int>(rows * top_k);
    float* weights = workspace.take<float>(rows * top_k);
    Projection projections[2] = {{&router_->matrix, logits}};
    if (router_->shared_gate) {
      shared_logits = workspace.take<float>(size_t(rows) * kColumnStep);
      projections[1] = {&*router_->shared_gate, shared_logits};
    }
    project(*runtime_, hidden, rows, norm_, {projections, shared_logits ? 2u : 1u});
    for_rows(*runtime_, rows, [&](int row, int) {
      router_->choose(logits + size_t(row) * stride, chosen + row * top_k, weights + row * top_k);
    });

    int* counts = workspace.take<int>(experts_);
    Group** group_of = workspace.take<Group*>(experts_);
    std::fill_n(counts, experts_, 0);
    for (int i = 0; i < rows * top_k; ++i) ++counts[chosen[i]];
    for (int e = 0; e < experts_; ++e) {
      if (counts[e]) group_of[e] = open(mlps_[e], counts[e]);
    }
    for (int i = 0; i < rows * top_k; ++i) join(group_of[chosen[i]], i / top_k, weights[i]);
    runtime_->experts_read += used;
  }
  if (int(mlps_.size()) > experts_) {
    Group* shared = open(mlps_.back(), rows);
    for (int row = 0; row < rows; ++row) {
      join(shared, row, shared_logits ? sigmoid(shared_logits[row * kColumnStep]) : 1);
    }
  }
  return {groups, used};
}

// Encodes each row once per format, and copies it into the tiles of its groups.
void FeedForward::gather(const float* hidden, int rows, std::span<Group> groups) {
  Runtime& runtime = *runtime_;
  const int width = this->width();
  Operand encoded[kFormats];
  for (Group& group : groups) {
    const auto& [gate, up, down] = *group.mlp;
    for (const Format format : {gate.format, up.format}) {
      if (!encoded[int(format)])
        encoded[int(format)] = Operand::untiled(runtime, format, rows, width);
    }
    group.gate_input = Operand(runtime, gate.format, group.count, width);
    group.up_input =
        up.format == gate.format ? Operand() : Operand(runtime, up.format, group.count, width);
    group.down_input = Operand(runtime, down.format, group.count, down.inputs);
  }

  float* normed = runtime.workspace.take<float>(size_t(runtime.pool.threads()) * width);
  for_rows(runtime, rows, [&](int row, int thread) {
    float* values = normed + size_t(thread) * width;
    norm_.apply(runtime, hidden + size_t(row) * width, width, values);
    for (const Operand& operand : encoded) {
      if (operand) operand.encode(row, 0, values, 0, width);
    }
  });

  if (rows == 1) {  // a single row is a tile already
    for (Group& group : groups) {
      group.gate_input = encoded[int(group.mlp->gate.format)];
      group.up_input = encoded[int(group.mlp->up.format)];
    }
    return;
  }
  runtime.pool.run(int(groups.size()), [&](int index, int) {
    Group& group = groups[index];
    const auto fill = [&](const Operand& operand, Format format) {
      for (int tile = 0; tile < operand.tiles(); ++tile) {
        const int* rows_of_tile = group.rows + operand.first_row(tile);
        for (int offset = 0, height = operand.height(tile); offset < height; ++offset) {
          operand.copy_row(tile, offset, encoded[int(format)], rows_of_tile[offset]);
        }
      }
    };
    fill(group.gate_input, group.mlp->gate.format);
    if (group.up_input) {
      fill(group.up_input, group.mlp->up.format);
    } else {
      group.up_input = group.gate_input;
    }
  });
}

// The gate and up products of all the groups, with the activation, encoded for the down product.
void FeedForward::expand(std::span<Group> groups) {
  Runtime& runtime = *runtime_;
  struct Task {
    const Group* group;
    int column, columns;
  };
  const auto output_bytes = [](const Group& group) {
    return group.mlp->gate.output_bytes + group.mlp->up.output_bytes;
  };
  size_t total_bytes = 0, most_tasks = 0, most_values = 0;
  for (const Group& group : groups) {
    total_bytes += group.mlp->gate.outputs * output_bytes(group);
    most_tasks += group.mlp->gate.outputs / kColumnStep;
  }
  Task* tasks = runtime.workspace.take<Task>(most_tasks);
  int task_count = 0;
  TaskSizes sizes(runtime, total_bytes);
  // The shared MLP has the most rows, so its tasks start first and small ones fill the end.
  for (auto group = groups.rbegin(); group != groups.rend(); ++group) {
    const int outputs = group->mlp->gate.outputs;
    for (int column = 0, columns; column < outputs; column += columns) {
      columns = sizes.next(outputs - column, output_bytes(*group));
      most_values = std::max(most_values, size_t(group->count) * columns);
      tasks[task_count++] = {&*group, column, columns};
    }
  }

  float* scratch = runtime.workspace.take<float>(2 * most_values * runtime.pool.threads());
  runtime.pool.run(task_count, [&](int index, int thread) {
    const auto& [group, column, columns] = tasks[index];
    float* gates = scratch + 2 * most_values * thread;
    float* ups = gates + most_values;
    const auto multiply = [&, column = column, columns = columns](
                              const Operand& input, const Matrix& matrix, float* out) {
      Product product;
      product.accumulate = false;
      product.next = tasks[index].group->mlp->up.from(column);
      for (int tile = 0; tile < input.tiles(); ++tile) {
        for (int offset = 0, height = input.height(tile); offset < height;
             ++offset, out += columns) {
          product.out[offset] = out;
          product.scales[offset] = matrix.scale;
        }
        input.multiply(tile, matrix, column, columns, product);
      }
    };
    multiply(group->gate_input, group->mlp->gate, gates);
    group->add_pages(runtime.kernels, group->mlp->gate, column, columns);
    multiply(group->up_input, group->mlp->up, ups);
    group->add_pages(runtime.kernels, group->mlp->up, column, columns);
    runtime.kernels.swiglu(gates, ups, group->count * columns);
    const Operand& next = group->down_input;
    for (int tile = 0; tile < next.tiles(); ++tile) {
      for (int offset = 0, height = next.height(tile); offset < height;
           ++offset, gates += columns) {
        next.encode(tile, offset, gates, column, columns);
      }
    }
  });
}

// A task owns some columns of the residual stream and takes them through every group, so that no
// two threads add to one value and the groups' results need no buffer.
void FeedForward::contract(std::span<Group> groups, float* hidden) {
  const int width = this->width();
  const size_t output_bytes = groups[0].mlp->down.output_bytes;
  TaskSizes sizes(*runtime_, width * output_bytes);
  int* edges = runtime_->workspace.take<int>(width / kColumnStep + 1);
  int task_count = 0;
  for (edges[0] = 0; edges[task_count] < width; ++task_count) {
    edges[task_count + 1] = edges[task_count] + sizes.next(width - edges[task_count], output_bytes);
  }
  runtime_->pool.run(task_count, [&](int index, int) {
    const int column = edges[index], columns = edges[index + 1] - column;
    Product product;
    product.accumulate = true;
    for (size_t g = 0; g < groups.size(); ++g) {
      const Group& group = groups[g];
      const Matrix& down = group.mlp->down;
      product.next = groups[std::min(g + 1, groups.size() - 1)].mlp->down.from(column);
      for (int tile = 0, member = 0; tile < group.down_input.tiles(); ++tile) {
        for (int offset = 0, height = group.down_input.height(tile); offset < height; ++offset) {
          product.out[offset] = hidden + size_t(group.rows[member]) * width + column;
          product.scales[offset] = group.weights[member++] * output_scale_ * down.scale;
        }
        group.down_input.multiply(tile, down, column, columns, product);
      }
      group.add_pages(runtime_->kernels, down, column, columns);
    }
  });
}

}  // namespace leadout
