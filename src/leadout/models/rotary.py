"""Rotary frequencies from a config, in any of the spellings that transformers has used."""

import math

import torch
from torch import Tensor

from leadout.backends.interface import Rotary
from leadout.checkpoints.config import Config
from leadout.checkpoints.quantization import is_for_mlx


def flat_rotary(config: Config, head_dim: int) -> Rotary:
    return read_rotary(flat_section(config), config, head_dim)


def flat_section(config: Config) -> Config:
    """For a model with one table: `rope_parameters`, or `rope_theta` with `rope_scaling`."""
    return config.section("rope_parameters" if "rope_parameters" in config else "rope_scaling")


def read_rotary(section: Config, config: Config, head_dim: int, share: float = 1.0) -> Rotary:
    """`config` supplies what `section` leaves out. By default, `share` of the channels turn."""
    theta = section.number("rope_theta", config.number("rope_theta", 10000.0))
    share = section.number("partial_rotary_factor", config.number("partial_rotary_factor", share))
    channels = int(head_dim * share)
    if not 2 <= channels <= head_dim or channels % 2 or theta <= 1:
        raise section.fault(f"cannot turn {channels} of {head_dim} channels with theta {theta}")
    # FP32 throughout: the last bit of a frequency shows in the angle a million tokens out.
    periods = theta ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
    amplitude = 1.0
    match section.text("rope_type", section.text("type", "default")):
        case "default":
            frequencies = 1 / periods
        case "linear":
            frequencies = 1 / periods / section.number("factor")
        case "llama3":
            frequencies = _llama3(1 / periods, section)
        case "yarn":
            frequencies, amplitude = _yarn(periods, theta, section, config)
        case other:
            raise section.fault(f"the rotary type {other!r} is not supported")
    # GGUF's form of `llama3`.
    divisors = section.items("frequency_divisors", float, [1.0] * len(periods))
    if len(divisors) != len(periods) or min(divisors) <= 0:
        raise section.fault(f"there must be {len(periods)} positive frequency divisors")
    frequencies = frequencies / torch.tensor(divisors)
    return Rotary(tuple(frequencies.tolist()), amplitude)


def _llama3(frequencies: Tensor, section: Config) -> Tensor:
    low, high = section.number("low_freq_factor"), section.number("high_freq_factor")
    turns = section.count("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = ((turns - low) / max(high - low, 1e-6)).clamp(0, 1)
    return frequencies * kept + frequencies * (1 - kept) / section.number("factor")


def _yarn(periods: Tensor, theta: float, section: Config, config: Config) -> tuple[Tensor, float]:
    section.expect("mscale", None)
    factor, pairs = section.number("factor"), len(periods)
    trained = section.count(
        "original_max_position_embeddings", config.count("max_position_embeddings")
    )

    def pair_with(turns: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * turns)) / math.log(theta)

    low, high = (
        pair_with(section.number("beta_fast", 32)),
        pair_with(section.number("beta_slow", 1)),
    )
    if section.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - ((torch.arange(pairs) - low) / max(high - low, 1e-3)).clamp(0, 1)
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    usual = 1 + 0.1 * math.log(max(factor, 1))
    # mlx-lm ignores the key, and poolside's MLX files have a wrong 1 there.
    return frequencies, usual if is_for_mlx(config) else section.number("attention_factor", usual)
