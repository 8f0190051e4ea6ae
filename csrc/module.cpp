// The Python module. Arrays come as NumPy views, so it is not linked against PyTorch.
// Weights come as rows of bytes, which a `Format` says how to read.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "attention.h"
#include "convert.h"
#include "convolution.h"
#include "delta_net.h"
#include "feed_forward.h"
#include "sampler.h"
#include "tap.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace leadout {
namespace {

template <class T, size_t kDimensions>
using Array = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using ByteRows = Array<const uint8_t, 2>;
using Rows = Array<float, 2>;
using Indices = Array<const int32_t, 1>;
using Table = Array<const int32_t, 2>;
using Spans = nb::ndarray<const int32_t, nb::shape<-1, 4>, nb::c_contig, nb::device::cpu>;
// Rows of logits may be padded.
using Logits = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using PickFields = std::tuple<size_t, float, int, float, float, uint64_t, std::optional<Indices>,
                              std::optional<Array<const float, 2>>, std::optional<Indices>>;
using Restore = std::function<Array<const uint8_t, 1>(int, int)>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class T>
nb::ndarray<nb::numpy, T, nb::ndim<1>> view(T* values, size_t count) {
  return {values, {count}};
}

FloatRows float_rows(Format format, const ByteRows& values) {
  const int width = int(values.shape(1) / (format == Format::kFloat32 ? 4 : 2));
  require(is_plain(format) && width % kColumnStep == 0,
          "expected floating-point rows whose width is a multiple of 32");
  return {format, values.data(), int(values.shape(0)), width};
}

Round round_of(const Rows& hidden, const Spans& spans, int width) {
  const Round round{reinterpret_cast<const Span*>(spans.data()), int(spans.shape(0)),
                    int(hidden.shape(0))};
  require(round.rows > 0 && int(hidden.shape(1)) == width, "the rows do not fit the block");
  return round;
}

PageTable table_of(const Table& table, int pages) {
  return {pages, table.data(), int(table.shape(0)), int(table.shape(1))};
}

template <class Mixer>
nb::ndarray<nb::numpy, uint8_t, nb::ndim<2>> pages_of(const Mixer& mixer) {
  return {mixer.storage(), {mixer.pages(), mixer.page_bytes()}};
}

std::span<const float> logit_row(const Logits& logits, size_t row) {
  require(row < logits.shape(0) && logits.stride(1) == 1, "no such row of logits");
  return {logits.data() + row * logits.stride(0), logits.shape(1)};
}

Pick read_pick(const Logits& logits, const PickFields& fields) {
  const auto& [row, temperature, top_k, top_p, min_p, key, edited, edits, allowed] = fields;
  Pick pick{logit_row(logits, row).data(), temperature, top_k, top_p, min_p, key, {}, nullptr, {}};
  require(temperature >= 0 && min_p <= 1, "the sampling options are out of range");
  if (edited) {
    require(edits && edits->size() == 3 * edited->size(), "each edited token needs three numbers");
    pick.edited = {edited->data(), edited->size()};
    pick.edits = edits->data();
    for (const int32_t token : pick.edited) {
      require(size_t(token) < logits.shape(1), "an edited token is outside the vocabulary");
    }
  }
  if (allowed) pick.allowed = {allowed->data(), allowed->size()};
  return pick;
}

void bind_weights(nb::module_& module) {
  nb::enum_<Format> formats(module, "Format");
  for (int index = 0; index < kFormats; ++index) formats.value(kFormatNames[index], Format(index));
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<const Runtime&, Format, int, int, float>(), "One that a store holds.")
      .def_ro("format", &Matrix::format)
      .def_ro("scale", &Matrix::scale)
      .def_prop_ro("data", [](const Matrix& self) { return view(self.data.get(), self.bytes()); })
      .def_prop_ro("padded_outputs", &Matrix::padded_outputs);
  nb::class_<Norm>(module, "Norm", "An empty weight is no norm.")
      .def(nb::init<std::vector<float>, float>());
  nb::class_<Mlp>(module, "Mlp").def(nb::init<Matrix, Matrix, Matrix>());
  nb::class_<Rotary>(module, "Rotary").def(nb::init<std::vector<float>, float>());
  nb::class_<Router>(module, "Router")
      .def(nb::init<Matrix, std::vector<float>, int, bool, bool, float, float,
                    std::optional<Matrix>>(),
           "matrix"_a, "selection_bias"_a, "top_k"_a, "sigmoid"_a, "normalize"_a, "softcap"_a,
           "scale"_a, "shared_gate"_a.none());
  nb::class_<AttentionWeights>(module, "AttentionWeights")
      .def(nb::init<Norm, Norm, Norm, Matrix, Matrix, Matrix, Matrix, std::optional<Matrix>>(),
           "input_norm"_a, "query_norm"_a, "key_norm"_a, "query"_a, "key"_a, "value"_a, "output"_a,
           "gate"_a.none());
  nb::class_<AttentionSettings>(module, "AttentionSettings", "A window of 0 is none.")
      .def(nb::init<int, int, bool, float, float, bool>(), "head_dim"_a, "window"_a, "causal"_a,
           "score_scale"_a, "output_scale"_a, "has_sigmoid_gates"_a);
  using Floats = std::vector<float>;
  nb::class_<DeltaWeights>(module, "DeltaWeights")
      .def(nb::init<Norm, Norm, Matrix, Matrix, Matrix, Matrix, Matrix, Floats, Floats, Floats>(),
           "input_norm"_a, "output_norm"_a, "convolved"_a, "gate"_a, "decay"_a, "strength"_a,
           "output"_a, "convolution"_a, "rates"_a, "decay_bias"_a);
  nb::class_<DeltaSettings>(module, "DeltaSettings")
      .def(nb::init<int, int, bool, int, float>(), "head_dim"_a, "key_heads"_a, "is_tiled"_a,
           "draft_rows"_a, "output_scale"_a);

  module.def(
      "pack",
      [](Runtime& runtime, Format format, const ByteRows& codes,
         const std::optional<ByteRows>& scales, float scale,
         const std::optional<Array<uint8_t, 1>>& place) {
        const FormatKernels& kernels = runtime.kernels_for(format);
        const size_t outputs = codes.shape(0), blocks = codes.shape(1) / kernels.code_bytes;
        require(codes.shape(1) == blocks * kernels.code_bytes &&
                    (scales ? scales->size() : 0) == outputs * blocks * kernels.scale_bytes,
                "the scales do not fit the codes");
        return Matrix(runtime, format, int(outputs), int(blocks * kernels.block_values),
                      codes.data(), scales ? scales->data() : nullptr, scale,
                      place ? std::span(place->data(), place->size()) : std::span<uint8_t>());
      },
      "runtime"_a, "format"_a, "codes"_a, "scales"_a.none(), "scale"_a,
      "place"_a.noconvert().none(), Unlocked());
  module.def(
      "checksum",
      [](const Runtime& runtime, const Array<const uint8_t, 1>& bytes) {
        require(bytes.size() % kDiskPageBytes == 0, "a checksum is of whole pages");
        return runtime.kernels.checksum(bytes.data(), 0, bytes.size() / kDiskPageBytes);
      },
      Unlocked());
  module.def(
      "peak_magnitude",
      [](Runtime& runtime, Format format, const ByteRows& values) {
        return peak_magnitude(runtime, float_rows(format, values));
      },
      Unlocked());
  module.def(
      "quantize",
      [](Runtime& runtime, Format format, const ByteRows& values, Format target, float global_scale,
         const Array<uint8_t, 2>& codes, const Array<uint8_t, 2>& scales) {
        const FloatRows source = float_rows(format, values);
        const size_t count = size_t(source.rows) * source.width;
        require((target == Format::kNvfp4 || target == Format::kInt8) &&
                    codes.size() == (target == Format::kNvfp4 ? count / 2 : count) &&
                    scales.size() == count / 16,
                "the outputs do not fit the matrix");
        if (target == Format::kNvfp4) {
          return to_nvfp4(runtime, source, global_scale, codes.data(), scales.data());
        }
        to_int8(runtime, source, reinterpret_cast<int8_t*>(codes.data()),
                reinterpret_cast<uint16_t*>(scales.data()));
      },
      Unlocked());
  module.def(
      "to_ggml",
      [](Runtime& runtime, Format format, const ByteRows& values, Format target,
         const Array<uint8_t, 2>& blocks) {
        to_ggml(runtime, float_rows(format, values), target, {blocks.data(), blocks.size()});
      },
      Unlocked());
}

void bind_blocks(nb::module_& module) {
  nb::class_<ExpertStore>(module, "ExpertStore")
      .def("__init__",
           [](ExpertStore* self, const Runtime& runtime, int file,
              const std::vector<uint32_t>& checksums, Restore restore,
              const std::vector<int>& class_of, const std::vector<size_t>& class_bytes,
              const std::vector<int>& class_slots) {
             const auto in_python = [restore](int expert, std::span<uint8_t> slot, int error) {
               const nb::gil_scoped_acquire locked;
               const auto bytes = restore(expert, error);
               require(bytes.size() == slot.size(), "the expert does not fit its slot");
               std::copy_n(bytes.data(), slot.size(), slot.data());
             };
             new (self) ExpertStore(runtime, file, checksums, in_python, class_of, class_bytes,
                                    class_slots);
           })
      .def_prop_ro("kept", [](ExpertStore& self) { return view(self.kept.data(), self.size()); })
      .def_prop_ro("routed_rows",
                   [](ExpertStore& self) { return view(self.routed_rows.data(), self.size()); })
      .def_ro("misses", &ExpertStore::misses)
      .def_ro("missed_bytes", &ExpertStore::missed_bytes)
      .def_rw("checks", &ExpertStore::checks);
  nb::class_<Block>(module, "Block");
  nb::class_<FeedForward, Block>(module, "FeedForward")
      .def(nb::init<std::shared_ptr<Runtime>, Norm, std::optional<Router>, std::vector<Mlp>,
                    std::optional<Mlp>, float, std::shared_ptr<ExpertStore>, int>(),
           "runtime"_a, "norm"_a, "router"_a.none(), "experts"_a, "shared"_a.none(),
           "output_scale"_a, "store"_a.none(), "first_stored"_a);
  nb::enum_<CacheType>(module, "CacheType")
      .value("BFLOAT16", CacheType::kBfloat16)
      .value("FP8", CacheType::kFp8)
      .value("INT8", CacheType::kInt8);
  nb::class_<Attention, Block>(module, "Attention", "It reads `page_table` in every round.")
      .def(
          "__init__",
          [](Attention* self, std::shared_ptr<Runtime> runtime, AttentionWeights weights,
             AttentionSettings settings, std::shared_ptr<Rotary> rotary, const Table& table,
             int pages, CacheType type, float key_scale, float value_scale) {
            new (self) Attention(runtime, weights, settings, rotary,
                                 {type, key_scale, value_scale, table_of(table, pages)});
          },
          "runtime"_a, "weights"_a, "settings"_a, "rotary"_a, "page_table"_a.noconvert(), "pages"_a,
          "cache_type"_a, "key_scale"_a, "value_scale"_a, nb::keep_alive<1, 6>())
      .def(
          "write_context",
          [](Attention& self, const Rows& rows, const Spans& spans, bool normalize) {
            self.write_context(rows.data(), round_of(rows, spans, self.width()), normalize);
          },
          Unlocked())
      .def_prop_ro("storage", pages_of<Attention>);
  nb::class_<DeltaNet, Block>(module, "DeltaNet", "It reads `page_table` in every round.")
      .def(
          "__init__",
          [](DeltaNet* self, std::shared_ptr<Runtime> runtime, DeltaWeights weights,
             DeltaSettings settings, const Table& table, int pages) {
            new (self) DeltaNet(runtime, weights, settings, table_of(table, pages));
          },
          "runtime"_a, "weights"_a, "settings"_a, "page_table"_a.noconvert(), "pages"_a,
          nb::keep_alive<1, 5>())
      .def_prop_ro("storage", pages_of<DeltaNet>);
  nb::class_<Tap, Block>(module, "Tap", "It writes `out` in every round.")
      .def(
          "__init__",
          [](Tap* self, std::shared_ptr<Runtime> runtime, Norm norm,
             const nb::ndarray<float, nb::ndim<2>, nb::device::cpu>& out) {
            require(out.stride(1) == 1 && out.stride(0) > 0, "a tap's rows must be contiguous");
            new (self)
                Tap(runtime, norm, out.data(), int(out.shape(0)), int(out.shape(1)), out.stride(0));
          },
          "runtime"_a, "norm"_a, "out"_a.noconvert(), nb::keep_alive<1, 4>());
  module.def(
      "run_blocks",
      [](const Runtime& runtime, const std::vector<Block*>& blocks, const Rows& hidden,
         const Spans& spans) {
        for (Block* block : blocks) {
          if (runtime.is_interrupted) return false;
          block->run(hidden.data(), round_of(hidden, spans, block->width()));
        }
        return true;
      },
      "runtime"_a, "blocks"_a, "hidden"_a.noconvert(), "spans"_a, Unlocked(),
      "Whether all of them ran.");
}

void bind_rows(nb::module_& module) {
  module.def("embed", [](Runtime& runtime, const Matrix& table, const Indices& tokens, float scale,
                         const Rows& out) {
    require(out.size() == tokens.size() * table.inputs, "the output does not fit the tokens");
    for (size_t i = 0; i < tokens.size(); ++i) {
      require(tokens(i) >= 0 && tokens(i) < table.outputs, "a token is outside the vocabulary");
    }
    for_rows(runtime, int(tokens.size()), [&](int row, int) {
      table.unpack(runtime, tokens(row), scale, out.data() + size_t(row) * table.inputs);
    });
  });
  module.def(
      "normalize",
      [](Runtime& runtime, const Norm& norm, const Rows& rows, const std::optional<Indices>& chosen,
         const Rows& out) {
        const size_t width = rows.shape(1), count = chosen ? chosen->size() : rows.shape(0);
        require(out.size() == count * width && width % kColumnStep == 0 &&
                    (norm.weight.empty() || norm.weight.size() == width),
                "the norm or the output does not fit the rows");
        for (size_t i = 0; i < count; ++i) {
          const size_t row = chosen ? (*chosen)(i) : i;
          require(row < rows.shape(0), "no such row");
          norm.apply(runtime, rows.data() + row * width, int(width), out.data() + i * width);
        }
      },
      "runtime"_a, "norm"_a, "rows"_a, "chosen"_a.none(), "out"_a.noconvert());
  module.def(
      "multiply",
      [](Runtime& runtime, const Matrix& matrix, const Rows& rows, float scale, const Rows& out) {
        require(rows.shape(0) > 0 && int(rows.shape(1)) == matrix.inputs &&
                    out.size() == rows.shape(0) * matrix.padded_outputs(),
                "the rows or the output do not fit the matrix");
        runtime.workspace.reset();
        const Projection projection{&matrix, out.data(), scale};
        project(runtime, rows.data(), int(rows.shape(0)), {}, {&projection, 1});
      },
      Unlocked());
  module.def(
      "convolve",
      [](Runtime& runtime, const Array<const float, 2>& base, const Logits& kernels,
         const Spans& spans, const Rows& rows, const std::optional<Rows>& less,
         const std::optional<Rows>& onto, const Rows& out) {
        const int taps = int(base.shape(0)), width = int(base.shape(1));
        const int groups = int(kernels.shape(1)) / taps;
        const Round round = round_of(rows, spans, width);
        require(
            groups > 0 && width % groups == 0 && kernels.shape(0) == rows.shape(0) &&
                kernels.stride(1) == 1 && out.size() == rows.size() &&
                (less ? onto && less->size() == rows.size() && onto->size() == rows.size() : !onto),
            "the operands do not fit the convolution");
        const size_t stride = kernels.stride(0);
        const Convolution convolution{base.data(), taps, width, kernels.data(), stride, groups};
        convolution.apply(runtime, round, rows.data(), less ? less->data() : nullptr,
                          onto ? onto->data() : nullptr, out.data());
      },
      "runtime"_a, "base"_a, "kernels"_a, "spans"_a, "rows"_a, "less"_a.none(), "onto"_a.none(),
      "out"_a.noconvert());
  module.def("pick",
             [](Runtime& runtime, const Logits& logits, const std::vector<PickFields>& requests,
                const Indices& tokens, bool confidence) {
               require(tokens.size() == logits.shape(1), "each column needs a token");
               std::vector<Pick> picks;
               for (const PickFields& fields : requests) picks.push_back(read_pick(logits, fields));
               return pick_tokens(runtime, picks, {tokens.data(), tokens.size()}, confidence);
             });
  module.def("rank", [](Runtime& runtime, const Logits& logits, size_t row, int count) {
    return rank_logits(runtime, logit_row(logits, row), count);
  });
}

}  // namespace
}  // namespace leadout

NB_MODULE(_native, module) {
  using namespace leadout;
  // An engine's thread may still hold its model when the interpreter exits.
  nb::set_leak_warnings(false);
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("DISK_PAGE_BYTES") = kDiskPageBytes;
  module.attr("COLUMN_STEP") = kColumnStep;
  module.def("supported_kernels", supported_kernels);
  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<const std::string&, int>())
      .def("set_codebook",
           [](Runtime& self, Format format, const std::vector<int8_t>& levels,
              const ByteRows& grid) {
             self.set_codebook(format, levels, {grid.data(), grid.size()}, int(grid.shape(1)));
           })
      .def("interrupt", [](Runtime& self, bool stop) { self.is_interrupted = stop; })
      .def_ro("experts_read", &Runtime::experts_read);
  bind_weights(module);
  bind_blocks(module);
  bind_rows(module);
}
