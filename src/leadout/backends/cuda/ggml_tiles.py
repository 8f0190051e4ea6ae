"""Repacking affine codes, and ggml's blocks in at most 4% more bytes than the file has.

A lane decodes 32 consecutive inputs of one output, so it reads one set of scales and shares no
grid entry. A tile is int32, with these parts in turn:

- Each lane's words of codes: [words, 64 outputs, 4 lanes].
- Each lane's up to four bytes of details. In a block of 32 these are its factors. In a block of 256
  they are its steps, then its minima or the high bits of its indices.
- For a block of 256, the FP16 factors of 32 outputs. Each of its two tiles has half of them.

An affine tile has the same words, and then each output's scale and offset for each group.

Where signs have even parity, the lowest four bits of the details are added to the signs that the
file leaves out. The parities then give those bits, and the bits the true signs.
"""

import torch
from torch import Tensor

from leadout.backends.cuda.sizes import LANE, PANEL, STEP, detail_bytes
from leadout.quant.bits import unpack_bits
from leadout.quant.formats import KEPT_FORMATS, KeptFormat
from leadout.quant.ggml import Fields, joined, unsplit
from leadout.quant.matrices import AffineMatrix, GgmlMatrix

# Rows are unpacked in chunks, since a code then takes a whole byte.
_CHUNK_WEIGHTS = 2**25
_GRID_AT = 12
# A word has four consecutive codes in the lowest bits of its bytes, the next above them.
_WORD_BYTES = 4


def ggml_tiles(matrix: GgmlMatrix, place: torch.device) -> Tensor:
    """[panels, steps, words of a tile]."""
    format, inputs = KEPT_FORMATS[matrix.kind], matrix.shape[1]
    padding = -inputs % STEP // LANE * format.stored_bytes
    parts = []
    for rows in torch.split(matrix.blocks, max(_CHUNK_WEIGHTS // inputs // STEP, 1) * STEP):
        blocks = torch.nn.functional.pad(rows.to(place), (0, padding, 0, -len(rows) % STEP))
        fields = format.read(blocks.reshape(-1, format.stored_bytes))
        parts.append(_tiles(format, fields, len(blocks) // PANEL))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def ggml_constants(format: KeptFormat) -> tuple[int, ...]:
    """The end of the kernels' CODING; see `decode_ggml`."""
    entry_weights = format.codebook.shape[1] if format.has_codebook else 0
    levels = _biased(format).view(torch.int32).tolist() if entry_weights == 1 else [0] * 4
    is_long, details = format.stored_weights > LANE, detail_bytes(format)
    return format.bits, format.bias, entry_weights, is_long, details, format.even_signs, *levels, 1


def affine_tiles(matrix: AffineMatrix, place: torch.device) -> tuple[Tensor, float]:
    """As `ggml_tiles`, with the factor of all the weights."""
    (pairs, factor), inputs, parts = matrix.in_halves(), matrix.shape[1], []
    height = max(_CHUNK_WEIGHTS // inputs // STEP, 1) * STEP
    chunks = torch.split(matrix.codes, height), torch.split(pairs, height)
    for stream, numbers in zip(*chunks, strict=True):
        rows, padding = -len(stream) % STEP, -inputs % STEP
        codes = unpack_bits(stream.to(place), matrix.bits)
        codes = torch.nn.functional.pad(codes, (0, padding, 0, rows))
        numbers = numbers.to(place).flatten(1).view(torch.uint8)
        numbers = torch.nn.functional.pad(numbers, (0, padding // matrix.group * 4, 0, rows))
        words, panels = _planes(codes.reshape(-1, LANE), matrix.bits), len(codes) // PANEL
        tiled = [_tiled(word, panels, 4 * STEP // LANE) for word in torch.split(words, 4, 1)]
        tiled.append(_tiled(numbers, panels, 4 * STEP // matrix.group))
        parts.append(torch.cat(tiled, 2).view(torch.int32))
    return parts[0] if len(parts) == 1 else torch.cat(parts), factor


def affine_constants(bits: int, group: int) -> tuple[int, ...]:
    return bits, 0, 0, False, 4, False, 0, 0, 0, 0, group // LANE


def ggml_table(format: KeptFormat | None, place: torch.device) -> Tensor:
    """int32: the shifts of a word's four bytes, four times the grid's address, and the grid."""
    grid = [_biased(format).view(torch.int32)] if format and format.has_grid else []
    table = torch.empty(_GRID_AT + sum(map(len, grid)), dtype=torch.int32, device=place)
    addresses = torch.full((4,), table.data_ptr() + 4 * _GRID_AT).view(torch.int32)
    return table.copy_(torch.cat([torch.arange(0, 32, 8, dtype=torch.int32), addresses, *grid]))


def _biased(format: KeptFormat) -> Tensor:
    """The codebook's bytes, each 128 above its value."""
    return (format.codebook.view(torch.uint8) ^ 0x80).flatten()


def _tiled(part: Tensor, panels: int, step_bytes: int) -> Tensor:
    """[panels, steps, bytes], from so many bytes for each step of each output."""
    return part.reshape(panels, PANEL, -1, step_bytes).transpose(1, 2).flatten(2)


def _planes(codes: Tensor, bits: int) -> Tensor:
    """The bytes of each lane's words: the low bits of its codes, and then any higher ones."""
    low_bits = 1 << bits.bit_length() - 1
    words = unsplit(codes & 2**low_bits - 1, _WORD_BYTES, low_bits)
    if bits == low_bits:
        return words
    return torch.cat([words, unsplit(codes >> low_bits, _WORD_BYTES, bits - low_bits)], 1)


def _tiles(format: KeptFormat, fields: Fields, panels: int) -> Tensor:
    def tiled(part: Tensor) -> Tensor:
        """From each lane's bytes."""
        return _tiled(part, panels, STEP // LANE * part.shape[1])

    factors = torch.cat([each for each in (fields.factor, fields.addend) if each is not None], 1)
    words, details = _on_grid(format, fields) if format.has_grid else _by_weight(format, fields)
    parts = [tiled(word) for word in torch.split(words, 4, 1)]
    if format.name == "mxfp4":
        parts.append(tiled((factors.view(torch.int32) >> 23).to(torch.uint8)))
    elif details is None:
        parts.append(tiled(factors.view(torch.uint8)))
    else:
        parts += [tiled(details)] if details.numel() else []
        blocks = factors.view(torch.uint8).view(panels, PANEL, -1, 2 * factors.shape[1])
        parts.append(blocks.transpose(1, 2).reshape(panels, parts[0].shape[1], -1))
    return torch.cat(parts, 2).view(torch.int32)


def _by_weight(format: KeptFormat, fields: Fields) -> tuple[Tensor, Tensor | None]:
    """The bytes of each lane's words and details."""
    codes = fields.codes.view(-1, LANE)
    if format.has_codebook:  # a permutation's selector is consecutive nibbles
        words = joined(codes.view(-1, LANE // 2, 2), 4)
    else:
        words = _planes(codes, format.bits)
    if fields.steps is None:
        return words, None
    numbers = [each for each in (fields.steps, fields.minima) if each is not None]
    details = torch.cat([each.reshape(len(codes), -1).view(torch.uint8) for each in numbers], 1)
    return words, joined(details.view(-1, 2, 2), 4) if details.shape[1] == 4 else details


def _on_grid(format: KeptFormat, fields: Fields) -> tuple[Tensor, Tensor]:
    assert fields.signs is not None and fields.steps is not None
    # Each eight signs become every fourth bit of a word.
    signs = unsplit(
        fields.signs.view(-1, 4, 2, 4).transpose(1, 2).reshape(-1, LANE), _WORD_BYTES, 1
    )
    indices, steps = (each.reshape(len(signs), -1).int() for each in (fields.codes, fields.steps))
    details = joined(steps >> 1, 4) | joined(indices >> 8, format.bits - 8) << 4 * steps.shape[1]
    if format.even_signs:
        signs[:, 3] ^= (details << 4).to(torch.uint8)
        details >>= 4
    words = torch.cat([indices.to(torch.uint8), signs], 1)
    return words, details[:, None].view(torch.uint8)[:, : detail_bytes(format)]
