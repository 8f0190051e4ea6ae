"""Writing a drafter as GGUF, laid out as llama.cpp's converter and poolside's files are."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from gguf import (
    GGML_QUANT_VERSION,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    LlamaFileType,
    TokenType,
    quantize,
)

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.gguf.checkpoint import GgufCheckpoint
from leadout.checkpoints.gguf.container import TensorInfo
from leadout.checkpoints.gguf.names import SELECTOR, TAP_NORMS
from leadout.checkpoints.gguf.settings import FINGERPRINT, FINGERPRINT_IN_CONFIG
from leadout.checkpoints.gguf.vocabulary import PREFIX, splitting_name
from leadout.checkpoints.gguf.writer import Value, encode, encode_header, encode_table, write_file
from leadout.checkpoints.stored import StoredMatrix, damaged, read_vector
from leadout.checkpoints.tensors import StoredTensor
from leadout.errors import CheckpointError
from leadout.models.describe import describe_lone_drafter, drafter_config
from leadout.models.families.dflash_gguf_keys import drafter_keys
from leadout.models.layout import ConvolutionLayout, DFlashLayout, NormLayout
from leadout.quant.formats import INT8_BLOCK

log = logging.getLogger(__name__)

WeightType = Literal["BF16", "Q8_0"]
# A matrix, norms one after the other, the offsets of a reduced head, or a convolution's base.
_Content = StoredMatrix | Sequence[NormLayout] | StoredTensor | ConvolutionLayout

_CHUNK_WEIGHTS = 2**22
# Beyond it, Q8_0's FP16 scale overflows.
_Q8_0_MAX = 65504 * 127


def export(
    drafter: Checkpoint, output: Path, weight_type: WeightType, target: Checkpoint | None
) -> list[TensorInfo]:
    """The tokenizer comes from `target`, or else from `drafter` if that has one."""
    config = drafter_config(drafter)
    keys: dict[str, Value] = {
        "general.architecture": "dflash",
        "general.type": "model",
        "general.file_type": LlamaFileType[f"MOSTLY_{weight_type}"].value,
        "general.quantization_version": GGML_QUANT_VERSION,
    }
    keys |= drafter_keys(config)
    if FINGERPRINT_IN_CONFIG in config:
        keys[FINGERPRINT] = json.dumps(config.values[FINGERPRINT_IN_CONFIG])
    vocab_size = config.count("vocab_size")
    encoded = _vocabulary(target or drafter, vocab_size, required=target is not None)
    if isinstance(drafter, GgufCheckpoint):
        # Its name, its licence and whatever else its maker put there.
        own = drafter.gguf.encoded.items()
        replaced = ("split.", "tokenizer.", "general.alignment")
        encoded |= {key: value for key, value in own if not key.startswith(replaced)}
    encoded = {key: encode(value) for key, value in keys.items()} | {
        key: value for key, value in encoded.items() if key not in keys
    }
    contents = {n: c for n, c in _contents(describe_lone_drafter(drafter)).items() if c}
    tensors, size = [], 0
    for name, content in contents.items():
        shape, kind = _stored_as(name, content, weight_type)
        tensors.append(TensorInfo(name, output, shape, kind, size))
        size += tensors[-1].nbytes + _padding(tensors[-1])
    header = encode_header(encoded, len(tensors), encode_table(tensors))
    write_file(output, header, _data(tensors, contents), size)
    return tensors


def _contents(layout: DFlashLayout) -> dict[str, _Content | None]:
    contents: dict[str, _Content | None] = {
        TAP_NORMS: [norm for norm in layout.tap_norms if norm],
        "fc.weight": layout.fuse,
        "enc.output_norm.weight": [layout.context_norm],
        "output_norm.weight": [layout.final_norm],
        "token_embd.weight": layout.embedding,
        "output.weight": layout.head,
        "d2t": layout.token_offsets,
    }
    for index, layer in enumerate(layout.layers):
        attention, mlp = layer.attention, layer.shared
        assert mlp and attention.query_norm and attention.key_norm
        modules: dict[str, _Content | None] = {
            "attn_norm": [attention.input_norm],
            "attn_q": attention.query,
            "attn_k": attention.key,
            "attn_v": attention.value,
            "attn_output": attention.output,
            "attn_q_norm": [attention.query_norm],
            "attn_k_norm": [attention.key_norm],
            "attn_gate": attention.gate,
            "ffn_norm": [layer.mlp_norm],
            "ffn_gate": mlp.gate,
            "ffn_up": mlp.up,
            "ffn_down": mlp.down,
        }
        contents |= {f"blk.{index}.{name}.weight": content for name, content in modules.items()}
    for index, pair in enumerate(layout.convolutions):
        for half, convolution in zip(("attn", "ffn"), pair, strict=True):
            contents[f"blk.{index}.{half}_conv_base"] = convolution
            contents[f"blk.{index}.{half}_conv_proj.weight"] = convolution.projection
    if selector := layout.selector:
        contents[SELECTOR] = selector.projection
        contents["selector_predecessor.weight"] = selector.predecessors
        contents["selector_successor.weight"] = selector.successors
    return contents


def _stored_as(name: str, content: _Content, weight_type: str) -> tuple[tuple[int, ...], str]:
    if isinstance(content, StoredMatrix):
        return content.shape, "BF16" if content.shape[1] % INT8_BLOCK else weight_type
    if isinstance(content, StoredTensor):
        return content.shape, "I64"
    if isinstance(content, ConvolutionLayout):
        return content.base.shape, "F32"
    shape = content[0].weight.shape
    return (len(content), *shape) if name == TAP_NORMS else shape, "F32"


def _padding(tensor: TensorInfo) -> int:
    return -tensor.nbytes % GGUF_DEFAULT_ALIGNMENT


def _data(tensors: Sequence[TensorInfo], contents: Mapping[str, _Content]) -> Iterator[bytes]:
    for tensor in tensors:
        content = contents[tensor.name]
        if isinstance(content, StoredMatrix):
            yield from _matrix_data(content, tensor.kind)
        elif isinstance(content, StoredTensor):
            yield (content.read() + torch.arange(content.shape[0])).numpy().tobytes()
        elif isinstance(content, ConvolutionLayout):
            yield read_vector(content.base).numpy().tobytes()
        else:
            yield from (read_vector(norm.weight).numpy().tobytes() for norm in content)
        yield bytes(_padding(tensor))


def _matrix_data(matrix: StoredMatrix, kind: str) -> Iterator[bytes]:
    outputs, inputs = matrix.shape
    step = max(_CHUNK_WEIGHTS // inputs, 1)
    for start in range(0, outputs, step):
        weights = matrix.rows(start, min(start + step, outputs)).read().dequantize()
        if not np.abs(weights.numpy()).max() < _Q8_0_MAX:
            raise damaged(matrix.values, "holds a weight that is not finite, or is far too large")
        if kind == "BF16":
            yield weights.bfloat16().view(torch.int16).numpy().tobytes()
        else:
            yield quantize(weights.numpy(), GGMLQuantizationType.Q8_0).tobytes()


def _vocabulary(source: Checkpoint, vocab_size: int, *, required: bool) -> dict[str, bytes]:
    if isinstance(source, GgufCheckpoint) and f"{PREFIX}tokens" in source.gguf.values:
        count = len(source.gguf.keys.items(f"{PREFIX}tokens", str))
        keys = {k: v for k, v in source.gguf.encoded.items() if k.startswith("tokenizer.")}
    elif required or (source.folder / "tokenizer.json").is_file():
        count, values = _tokenizer_keys(source, vocab_size)
        keys = {f"{PREFIX}{key}": encode(value) for key, value in values.items()}
    else:
        log.warning(
            "The file will have no tokenizer. Leadout needs none, but llama.cpp does: "
            "name the model that the drafter drafts for with --target."
        )
        return {f"{PREFIX}model": encode("none"), "dflash.vocab_size": encode(vocab_size)}
    if count != vocab_size:
        raise CheckpointError(
            f"{source} has {count} tokens and the drafter {vocab_size}; "
            "give the model that the drafter was trained for with --target"
        )
    return keys


def _tokenizer_keys(source: Checkpoint, vocab_size: int) -> tuple[int, dict[str, Value]]:
    tokenizer = source.tokenizer()
    stored = json.loads(tokenizer.inner.to_str())
    if stored["model"]["type"] != "BPE" or (stored["decoder"] or {}).get("type") != "ByteLevel":
        raise CheckpointError(
            f"the tokenizer of {source} is not a byte-level BPE; give the model's GGUF as --target"
        )
    texts = {index: text for text, index in tokenizer.inner.get_vocab().items()}
    # The embedding may have rows that no token uses.
    count = max(source.config().count("vocab_size", vocab_size), max(texts, default=0) + 1)
    kinds = dict.fromkeys(texts, TokenType.NORMAL)
    kinds |= dict.fromkeys(tokenizer.inner.get_added_tokens_decoder(), TokenType.USER_DEFINED)
    kinds |= dict.fromkeys(tokenizer.special_ids, TokenType.CONTROL)
    values: dict[str, Value] = {
        "model": "gpt2",
        "pre": splitting_name(tokenizer),
        "tokens": [texts.get(index, f"[PAD{index}]") for index in range(count)],
        "token_type": [kinds.get(index, TokenType.UNUSED).value for index in range(count)],
        "merges": [" ".join(pair) for pair in stored["model"]["merges"]],
    }
    # llama.cpp pairs a drafter only with a target that agrees on these.
    named, config = source.tokenizer_config(), source.config()
    for name in ("bos", "eos"):
        text = named.get(f"{name}_token")
        text = text.get("content") if isinstance(text, dict) else text
        index = tokenizer.token_id(text) if isinstance(text, str) else None
        index = config.values.get(f"{name}_token_id") if index is None else index
        if type(index) is int and 0 <= index < count:
            values[f"{name}_token_id"] = index
    added = tokenizer.encode("", add_special_tokens=True)
    values["add_bos_token"] = added[:1] == [values.get("bos_token_id")]
    return count, values
