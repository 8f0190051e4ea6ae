"""Choosing among the back ends that a machine offers, and a plan that this very machine grants."""

import logging
from dataclasses import replace

from leadout.backends.description import Needs
from leadout.config.engine import EngineOptions
from leadout.errors import OptionError
from leadout.loader.fitting import fit
from leadout.loader.machine import Machine
from leadout.loader.plan import Plan
from leadout.loader.refusal import refusal
from leadout.loader.resolve import ModelFiles

log = logging.getLogger(__name__)


def accepts(
    options: EngineOptions, files: ModelFiles, machine: Machine, *, records_features: bool = False
) -> bool:
    """If not, the reason has been logged. It is an error where no other back end may follow."""
    device, drafter = machine.device, files.drafter
    layers = [*files.layout.layers, *(drafter.layout.layers if drafter else ())]
    groups = [*files.matrix_groups, *(drafter.matrix_groups if drafter else ())]
    needs = Needs(
        head_dims={layer.mixer.head_dim for layer in layers},
        quantized_formats={each.example.type_name for each in groups if each.example.is_quantized},
        has_uneven_experts=files.layout.has_uneven_experts,
        records_features=records_features,
    )
    reason = device.why_not(options, needs)
    if reason and (options.backend != "auto" or device.instead != "cpu"):
        raise OptionError(
            f"the {device.name} back end cannot run this: {reason}; use --backend {device.instead}"
        )
    if not reason and options.backend == "auto" and device.cpu_stands_in:
        # Another back end gives other answers, so what is free at the moment must not choose it.
        idle = fit(options, files, machine.idle())
        reason = None if idle.fits else refusal(idle)
    if reason:
        log.warning("%s runs on the CPU and not on the GPU: %s.", files.source, reason)
    return not reason


def fit_here(options: EngineOptions, files: ModelFiles, machine: Machine) -> Plan:
    """As `fit`, within what the slow tier gives when it is tried."""
    plan = fit(options, files, machine)
    if not plan.fits or not plan.placement:
        return plan
    granted, problem = plan.placement.tier.probe(plan.placement.slow_bytes)
    if granted < plan.placement.slow_bytes:
        plan = fit(options, files, replace(machine, slow_bytes=granted))
    if not plan.fits:
        raise OptionError(problem)
    return plan
