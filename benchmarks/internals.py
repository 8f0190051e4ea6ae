"""What several benchmarks need of Leadout beyond its Python API and its command line."""

import math
from statistics import mean, median

import torch

from benchmarks.timing import timed
from leadout.backends.batch import Segment
from leadout.chat.template import ChatTemplate
from leadout.checkpoints.locate import locate
from leadout.models.describe import describe_model
from leadout.models.precision import Conversion, matrices
from leadout.quant.matrices import FloatMatrix
from support.engines import request
from support.rig import KERNELS, Rig


def engine_of(model):
    return model._engine


def expert_tiers(model):
    return engine_of(model)._runner.experts.tiers


def chat_request(engine, question, **params):
    text = ChatTemplate.load(engine.info.folder).render([{"role": "user", "content": question}])
    return request(engine.info.tokenizer.encode(text, add_special_tokens=False), **params)


class Weights:
    """What a round has to read and multiply with NVFP4 experts, or a GGUF file's as they are."""

    def __init__(self, path, dense="8bit"):
        def loaded_bytes(matrix, role):
            return matrix.loaded_bytes(self.conversion.target(matrix, role))

        layout = describe_model(locate(str(path)))
        dense = "checkpoint" if path.suffix == ".gguf" else dense
        self.conversion = Conversion.choose(layout, "nvfp4", dense)
        _embedding, *every_round = (pair for pair in matrices(layout) if pair[1] != "experts")
        routed = [layer.experts for layer in layout.layers if layer.experts]
        self.dense_bytes = sum(loaded_bytes(*pair) for pair in every_round)
        # A round reads each recurrent state, and writes it again.
        mixers = (layer.mixer for layer in layout.layers)
        self.dense_bytes += 2 * sum(each.cached_heads * each.head_slot_bytes(0) for each in mixers)
        # The mean over the layers, whose formats may differ.
        self.expert_bytes = mean(
            sum(loaded_bytes(matrix, "experts") for matrix in experts.mlps[0]) for experts in routed
        )
        self.all_expert_bytes = int(len(routed) * len(routed[0].mlps) * self.expert_bytes)
        chosen = len(routed) * routed[0].routing.top_k
        self.bytes_for_one_token = self.dense_bytes + chosen * self.expert_bytes
        self.dense_count = sum(math.prod(matrix.shape) for matrix, _ in every_round)
        self.chosen_count = chosen * sum(math.prod(matrix.shape) for matrix in routed[0].mlps[0])


class BareModel:
    """Forward passes on the CPU with no engine around them, with NVFP4 experts and 8-bit dense."""

    def __init__(self, folder, threads):
        self.weights = Weights(folder)
        options = {"conversion": self.weights.conversion, "threads": threads, "length": 512}
        self._rig = Rig(folder, KERNELS[0], **options)
        backend = self._rig.backend
        matrix = FloatMatrix(torch.randn(2048, 1024, dtype=torch.bfloat16))
        packed = backend.converter.to_nvfp4(matrix, 500.0), backend.converter.to_int8(matrix)
        self._linears = list(map(backend.linear, packed))

    def forward(self, position, tokens):
        """Its seconds, and the bytes of weights that it read."""
        rig, before = self._rig, self._rig.backend.experts_read
        seconds = timed(rig.decoder, rig.buffer.fill([Segment(0, position, tokens, len(tokens))]))
        experts = rig.backend.experts_read - before
        return seconds, self.weights.dense_bytes + experts * self.weights.expert_bytes

    def arithmetic_seconds(self):
        """Of one row, at the rates that the kernels reach on many rows with weights in cache."""
        rows = torch.randn(128, 1024)
        nvfp4, int8 = (
            median(timed(linear, rows) for _ in range(9)) / (128 * 2048 * 1024)
            for linear in self._linears
        )
        return self.weights.chosen_count * nvfp4 + self.weights.dense_count * int8
