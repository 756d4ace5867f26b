"""Train the network on random crops, and keep the weights that do best on held-out cases."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl

from calibrant.backend.arrays import Array, move, to_numpy
from calibrant.backend.devices import exact_convolutions, full_precision
from calibrant.backend.softmax import shifted
from calibrant.core.progress import track
from calibrant.engine.pieces import Index
from calibrant.engine.threads import run_all, thread_count
from calibrant.metrics.calibration import SMALLEST_PROBABILITY
from calibrant.softmax.neural.blocks import Block, attention
from calibrant.softmax.neural.network import (
    Network,
    Size,
    channels_last,
    input_channels,
    load_torch,
)
from calibrant.softmax.spatial.hedge import with_factors
from calibrant.softmax.spatial.maps import SpatialMap, hedged_softmax, pooled_with_top

# By the number of axes.
_CROP_SIDES = {2: 96, 3: 24}
_CROPS_A_STEP = 2
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 24, 100, 1500
_RATE, _DECAY, _BETAS = 2e-3, 0.02, (0.9, 0.99)
_WARM_UP_STEPS = 30
# The spreads of the changes to a training crop's image. Flips did worse: anatomy has a left and a right.
_CONTRAST, _BRIGHTNESS, _NOISE = 0.2, 0.2, 0.15
# The averaged weights are those of about the last eighth of the steps.
_AVERAGING = 8
_CHECKS = 8
# Where the top class is kept, this share of the loss is that of the result, and the rest that of the free logits.
_KEPT_SHARE = 0.7


class Crops(NamedTuple):
    """Tensors. The channels are (B, channels, *axes), and the others are tiles."""

    channels: Array
    logs: Array
    base: Array
    top: Array
    targets: Array
    weight: Array


class Trained(NamedTuple):
    """With the summed loss of each held-out block, and the same for the base."""

    network: Network
    losses: Array
    base_losses: Array


def steps_for(blocks: Sequence[Block]) -> int:
    voxels = [math.prod(block.shape) for block in blocks]
    crop = min(np.mean(voxels), _CROP_SIDES[len(blocks[0].shape)] ** len(blocks[0].shape))
    return int(np.clip(_EPOCHS * sum(voxels) / (_CROPS_A_STEP * crop), _FEWEST_STEPS, _MOST_STEPS))


def _limit_torch_threads(max_threads: int) -> Any:
    """Return a context that limits the calling thread only. `torch.set_num_threads` also sets new threads' default."""
    # torch initializes a thread's OpenMP limit on first use, which would overwrite this one.
    load_torch().get_num_threads()
    return threadpoolctl.ThreadpoolController().select(user_api="openmp").limit(limits=max_threads)


def train_side_by_side(train: Callable[[int, threading.Event], Trained], count: int, device: Any) -> list[Trained]:
    """Crops are too small to keep several cores busy, so on a CPU each member gets its share of torch's threads."""
    torch = load_torch()
    threads, has_failed = torch.get_num_threads(), threading.Event()
    at_once = min(count, threads, thread_count()) if device.type == "cpu" else 1

    def in_own_thread(member: int) -> Trained:
        # These modes are the caller's, and each thread has its own.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
            full_precision(device),
            _limit_torch_threads(threads // at_once),
        ):
            try:
                return train(member, has_failed)
            except BaseException:
                # Ctrl-C reaches only one of the threads.
                has_failed.set()
                raise

    with exact_convolutions(device):
        return run_all(in_own_thread, range(count), at_once)


@dataclass(frozen=True, eq=False)
class Trainer:
    """It stops early once `stop` is set."""

    base: SpatialMap
    stop: threading.Event
    device: Any
    rng: np.random.Generator

    def train(self, blocks: Sequence[Block], held_out: Sequence[Block], steps: int) -> Trained:
        torch, first = load_torch(), blocks[0]
        image_channels = 0 if first.image is None else len(first.image)
        start = Network.untrained(Size(len(first.logs), image_channels, len(first.shape)), self.rng)
        network, average = start.on(self.device).changed(torch.Tensor.requires_grad_), start.on(self.device)
        optimiser = torch.optim.AdamW(network.numbers(), _RATE, _BETAS, weight_decay=_DECAY, foreach=True)
        base_losses = self._held_out_losses(average, held_out)
        best, attentions = Trained(start, base_losses, base_losses), [_summed_attention(block) for block in blocks]
        for step in track(range(steps), "Training", steps):
            if self.stop.is_set():
                break
            # The rate is level for the first half, and then falls to nothing.
            optimiser.param_groups[0]["lr"] = _RATE * min((step + 1) / _WARM_UP_STEPS, 1, 2 * (1 - step / steps))
            optimiser.zero_grad()
            self._loss(network, self._random_crops(blocks, attentions)).backward()
            torch.nn.utils.clip_grad_norm_(network.numbers(), 1.0, foreach=True)
            optimiser.step()
            for averaged, latest in zip(average.numbers(), network.numbers(), strict=True):
                averaged.lerp_(latest.detach(), min(_AVERAGING / (step + 1), 1))
            is_check = (step + 1) * _CHECKS // steps > step * _CHECKS // steps
            if is_check and (losses := self._held_out_losses(average, held_out)).sum() < best.losses.sum():
                best = Trained(average.changed(lambda tensor: to_numpy(tensor).copy()), losses, base_losses)
        return best

    def _random_crops(self, blocks: Sequence[Block], attentions: Sequence[Array]) -> Crops:
        rng, chosen = self.rng, self.rng.integers(len(blocks), size=_CROPS_A_STEP).tolist()
        shapes = np.array([blocks[number].shape for number in chosen])
        sides, boxes = np.minimum(shapes.min(axis=0), _CROP_SIDES[shapes.shape[1]]), []
        for number, shape in zip(chosen, shapes, strict=True):
            centre = np.unravel_index(attentions[number].searchsorted(rng.random()), shape)
            starts = (centre - rng.integers(sides // 4, sides - sides // 4)).clip(0, shape - sides)
            boxes.append(tuple(map(slice, starts, starts + sides, strict=True)))
        return self._crops([blocks[number] for number in chosen], boxes, self._disturbed)

    def _crops(
        self, blocks: Sequence[Block], boxes: Sequence[Index], change: Callable[[Array], Array] | None = None
    ) -> Crops:
        """`change` is applied to the image."""
        torch = load_torch()

        def stacked(name: str) -> Array:
            arrays = [getattr(block, name)[(slice(None), *box)] for block, box in zip(blocks, boxes, strict=True)]
            return torch.from_numpy(np.stack(arrays)).to(self.device)

        logs, image = stacked("logs").float(), None if blocks[0].image is None else stacked("image").float()
        image = change(image) if change and image is not None else image
        channels = channels_last(input_channels(logs, image) * stacked("counts"))
        top, targets = (_as_tile(stacked(name)).long() for name in ("top", "targets"))
        return Crops(
            channels, _as_tile(logs), _as_tile(stacked("base").float()), top, targets, stacked("weight").flatten()
        )

    def _disturbed(self, image: Array) -> Array:
        """With another contrast, brightness and noise for each crop."""
        contrast, brightness, noise = self.rng.standard_normal((3, len(image), *[1] * (image.ndim - 1)), np.float32)
        grain = _NOISE * noise * self.rng.standard_normal(image.shape, np.float32)
        factor, offset = np.exp(_CONTRAST * contrast), _BRIGHTNESS * brightness + grain
        return image * move(factor, self.device) + move(offset, self.device)

    def _loss(self, network: Network, crops: Crops) -> Array:
        logits = _free_logits(network, crops)
        losses = -logits.log_softmax(0).gather(0, crops.targets)
        if self.base.keeps:
            kept = -pooled_with_top(logits, crops.top[0]).log_softmax(0).gather(0, crops.targets)
            losses = losses.lerp(kept, _KEPT_SHARE)
        return (losses[0] * crops.weight).mean()

    def _held_out_losses(self, network: Network, blocks: Sequence[Block]) -> Array:
        sums = []
        for block in blocks:
            crops = self._crops([block], [()])
            logits = _free_logits(network, crops)
            logits = pooled_with_top(logits, crops.top[0]) if self.base.keeps else shifted(logits)
            kept_top = crops.top[0] if self.base.keeps else None
            tempered = with_factors(shifted(crops.logs).exp(), self.base.hedge_factors, kept_top)
            probs = hedged_softmax(logits, tempered, self.base.hedge, None).gather(0, crops.targets)[0]
            sums.append(float(-(probs.clamp(min=SMALLEST_PROBABILITY).log() * crops.weight).sum()))
        return np.array(sums)


def _summed_attention(block: Block) -> Array:
    sums = np.cumsum(attention(block.logs) * block.counts[0], dtype=np.float64)
    return (sums / sums[-1]).astype(np.float32)


def _as_tile(values: Array) -> Array:
    return values.transpose(0, 1).reshape(values.shape[1], -1)


def _free_logits(network: Network, crops: Crops) -> Array:
    changes = _as_tile(network(crops.channels))
    return crops.base + changes - changes.gather(0, crops.top)
