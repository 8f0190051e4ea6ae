# The compiled module. Weights come as rows of bytes, which `Format` says how to read.

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]
_Ints = NDArray[np.int32]

PAGE_TOKENS: int
COLUMN_STEP: int

class Format(enum.Enum):
    NVFP4 = 0
    INT4 = 1
    INT8 = 2
    AFFINE_INT4 = 3
    AFFINE_INT8 = 4
    Q4_K = 5
    Q5_K = 6
    Q6_K = 7
    FP8_BY_32 = 8
    FP8_BY_128 = 9
    BFLOAT16 = 10
    FLOAT16 = 11
    FLOAT32 = 12

class Runtime:
    experts_read: int
    def __init__(self, kernels: str, threads: int, /) -> None: ...

class Matrix:
    padded_outputs: int

class Norm:
    # An empty weight is no norm.
    def __init__(self, weight: Sequence[float], epsilon: float, /) -> None: ...

class Mlp:
    def __init__(self, gate: Matrix, up: Matrix, down: Matrix, /) -> None: ...

class Rotary:
    def __init__(self, frequencies: Sequence[float], amplitude: float, /) -> None: ...

class Router:
    def __init__(
        self,
        matrix: Matrix,
        selection_bias: Sequence[float],
        top_k: int,
        sigmoid: bool,
        normalize: bool,
        softcap: float,
        scale: float,
    ) -> None: ...

class AttentionWeights:
    def __init__(
        self,
        input_norm: Norm,
        query_norm: Norm,
        key_norm: Norm,
        query: Matrix,
        key: Matrix,
        value: Matrix,
        output: Matrix,
        gate: Matrix | None,
    ) -> None: ...

class AttentionSettings:
    # A window of 0 is none.
    def __init__(
        self, head_dim: int, window: int, causal: bool, score_scale: float, output_scale: float
    ) -> None: ...

class Block: ...

class FeedForward(Block):
    def __init__(
        self,
        runtime: Runtime,
        norm: Norm,
        router: Router | None,
        experts: Sequence[Mlp],
        shared: Mlp | None,
        output_scale: float,
    ) -> None: ...

class Attention(Block):
    # It keeps `page_table` and reads it in every round.
    def __init__(
        self,
        runtime: Runtime,
        weights: AttentionWeights,
        settings: AttentionSettings,
        rotary: Rotary,
        page_table: _Ints,
        pages: int,
        fp8: bool,
        key_scale: float,
        value_scale: float,
    ) -> None: ...

class Tap(Block):
    # It keeps `out` and writes it in every round.
    def __init__(self, runtime: Runtime, norm: Norm, out: _Floats) -> None: ...

class ContextWriter:
    def __init__(
        self,
        runtime: Runtime,
        fuse: Matrix,
        norm: Norm,
        layers: Sequence[Block],
        normalize: bool,
        /,
    ) -> None: ...
    def run(self, features: _Floats, spans: _Ints, /) -> None: ...
    def flush(self, spans: _Ints, /) -> None: ...

def supported_kernels() -> list[str]: ...
def pack(
    runtime: Runtime, format: Format, codes: _Bytes, scales: _Bytes | None, scale: float
) -> Matrix: ...
def peak_magnitude(runtime: Runtime, format: Format, values: _Bytes, /) -> float: ...
def quantize(
    runtime: Runtime,
    format: Format,
    values: _Bytes,
    target: Format,
    global_scale: float,
    codes: _Bytes,
    scales: _Bytes,
    /,
) -> None: ...
def run_blocks(blocks: Sequence[Block], hidden: _Floats, spans: _Ints) -> None: ...
def embed(
    runtime: Runtime, format: Format, table: _Bytes, tokens: _Ints, scale: float, out: _Floats, /
) -> None: ...
def normalize(
    runtime: Runtime, norm: Norm, rows: _Floats, chosen: _Ints | None, out: _Floats
) -> None: ...
def multiply(
    runtime: Runtime, matrix: Matrix, rows: _Floats, scale: float, out: _Floats, /
) -> None: ...
def pick(
    runtime: Runtime,
    logits: _Floats,
    picks: Sequence[tuple[object, ...]],
    tokens: _Ints,
    confidence: bool,
    /,
) -> list[tuple[int, float]]: ...
def rank(runtime: Runtime, logits: _Floats, row: int, count: int, /) -> tuple[float, list[int]]: ...
