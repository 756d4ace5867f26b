"""The neural method: fit the spatial model, train a network on top, and keep that only if it gains."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.devices import choose_device
from calibrant.core.errors import listing
from calibrant.core.saving import Json, read_numbers
from calibrant.engine.dataset import DatasetInfo
from calibrant.softmax.fit.data import FitData, FitSettings, MethodFit
from calibrant.softmax.model.base import SoftmaxMap
from calibrant.softmax.model.encoding import Encoding
from calibrant.softmax.neural.blocks import Block, draw_blocks
from calibrant.softmax.neural.maps import NeuralMap
from calibrant.softmax.neural.network import Network, load_torch
from calibrant.softmax.neural.training import Trained, Trainer, steps_for, train_side_by_side
from calibrant.softmax.spatial.method import SpatialMethod

# Each member holds out other cases, so that all of them are trained on.
_MEMBERS = 2
_FEWEST_CASES, _HELD_OUT_SHARE = 8, 1 / 7
_LEAST_GAIN = 0.003


@dataclass(frozen=True, eq=False)
class NeuralMethod(SpatialMethod):
    def fit(self, data: FitData, settings: FitSettings) -> MethodFit[SoftmaxMap]:
        fit = super().fit(data, settings)
        fitted = _with_network(NeuralMap(**vars(fit.map)), data, settings)
        return replace(fit, map=fitted, nll=fit.nll * fitted.held_out_ratio)

    def restore(self, saved: Json, classes: int, encoding: Encoding) -> SoftmaxMap:
        network = None if saved["network"] is None else Network.restore(saved["network"], classes)
        has_spacings = network is not None and saved["spacings"] is not None
        return NeuralMap(
            **vars(super().restore(saved, classes, encoding)),
            network=network,
            spacings=read_numbers(saved, "spacings", (2, saved["network"]["dimensions"]), 0) if has_spacings else None,
            held_out_ratio=float(read_numbers(saved, "held_out_ratio", (), 0)),
            verdict=str(saved["verdict"]),
        )


NEURAL, FREE_NEURAL = NeuralMethod("neural", "argmax"), NeuralMethod("neural")


def check_ready_for_network(info: DatasetInfo) -> None:
    load_torch()
    if len(info.image_channels) > 1:
        raise ValueError(
            "Every case must have an image with the same channels, or none may, but the cases have "
            f"{listing(sorted(info.image_channels))} channels."
        )


def _with_network(base: NeuralMap, data: FitData, settings: FitSettings) -> NeuralMap:
    assert data.all_data is not None
    if max(data.survey.info.dimensions) not in (2, 3):
        return replace(base, verdict="a network needs 2-D or 3-D cases")
    blocks = draw_blocks(data, data.all_data, base, settings.seed) if data.survey.units >= _FEWEST_CASES else []
    # In the order of the cases, since groups have other codes when they come by another way.
    units = list(dict.fromkeys(block.unit for block in blocks))
    if len(units) < (2 if data.rough else _FEWEST_CASES):
        return replace(base, verdict=f"a network needs at least {_FEWEST_CASES} cases or groups")
    # A reviewer's fold stands in for the whole fit, so it trains as long, and has a network whatever that gains.
    held_units = _held_out_units(units, settings.seed, 1 if data.rough else _MEMBERS)
    held_out = [[block for block in blocks if block.unit in own] for own in held_units]
    steps = settings.steps or steps_for(blocks)
    device = choose_device(settings.device) or load_torch().device("cpu")

    def train(member: int, stop: threading.Event) -> Trained:
        trainer = Trainer(base, stop, device, np.random.default_rng([settings.seed, member]))
        return trainer.train([one for one in blocks if one.unit not in held_units[member]], held_out[member], steps)

    members = train_side_by_side(train, len(held_units), device)
    network = Network.joined([member.network for member in members])
    if data.rough:
        return replace(base, network=network, spacings=_spacings(blocks))
    gain, error = _gain(members, [block.unit for own in held_out for block in own])
    on = f"{sum(map(len, held_units))} held-out cases or groups"
    if gain <= max(error, _LEAST_GAIN):
        return replace(base, verdict=f"the network did not clearly beat the spatial model on {on}")
    verdict = f"the network lowered the spatial model's NLL by {gain:.1%} on {on}"
    return replace(base, network=network, spacings=_spacings(blocks), held_out_ratio=1 - gain, verdict=verdict)


def _held_out_units(units: Sequence[int], seed: int, members: int) -> list[set[int]]:
    """For each member. Neighbours in a folder often share a video or a site, so each holds out one stretch of it."""
    count, start = max(round(_HELD_OUT_SHARE * len(units)), 1), np.random.default_rng(seed).integers(len(units))
    starts = (start + member * len(units) // members for member in range(members))
    return [set(np.roll(units, -own)[:count].tolist()) for own in starts]


def _gain(members: Sequence[Trained], units: Sequence[int]) -> tuple[float, float]:
    """As a share of the base's loss, with its standard error."""
    inverse = np.unique(units, return_inverse=True)[1]
    losses = np.bincount(inverse, np.concat([member.losses for member in members]))
    base = np.bincount(inverse, np.concat([member.base_losses for member in members]))
    total = max(base.sum(), 1e-300)
    gain = (base.sum() - losses.sum()) / total
    return float(gain), float(np.std(base - losses - gain * base, ddof=1) * math.sqrt(len(base)) / total)


def _spacings(blocks: Sequence[Block]) -> Array | None:
    known = [block.spacing for block in blocks if block.spacing]
    return np.array([np.min(known, axis=0), np.max(known, axis=0)]) if known else None
