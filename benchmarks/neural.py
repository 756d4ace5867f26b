"""All that a user may have beside the logits: the image, several folds and several raters."""

import importlib.util
import sys
import time

import numpy as np
import torch
from torch import nn

import calibrant as cb
from benchmarks.common import SHARED, row, run, seconds, table, timed
from benchmarks.default import SHIFTS, folders, nll, outputs


def cases_of(name, logits=None, **options):
    own, labels = folders(name)
    return list(cb.read_cases(logits or own, labels, images=outputs() / name / "images", **options))


class LocalTemperature:
    """One temperature for each voxel, from the logits and the image, after Ding et al., 2021.

    It is a plain dilated network and not their tree of convolutions. It keeps the weights that do best on a fifth of
    the cases.
    """

    def fit(self, cases, epochs=30):
        torch.manual_seed(0)
        examples = [(*self._inputs(case), torch.tensor(np.asarray(case.targets, np.int64))[None]) for case in cases]
        channels = examples[0][1].shape[1]
        convolution = nn.Conv2d if examples[0][2].ndim == 3 else nn.Conv3d
        self.network = nn.Sequential(
            *(convolution(channels, 8, 3, padding=1), nn.ReLU()),
            *(convolution(8, 8, 3, padding=2, dilation=2), nn.ReLU()),
            *(convolution(8, 8, 3, padding=4, dilation=4), nn.ReLU()),
            convolution(8, 1, 1),
        )
        optimiser, best = torch.optim.Adam(self.network.parameters(), 3e-3), (np.inf, None)
        held_out, others = examples[: len(cases) // 5], examples[len(cases) // 5 :]
        for _ in range(epochs):
            for index in torch.randperm(len(others)):
                optimiser.zero_grad()
                self._loss(*others[index]).backward()
                optimiser.step()
            with torch.no_grad():
                loss = sum(float(self._loss(*example)) for example in held_out)
            if loss < best[0]:
                best = loss, {name: value.clone() for name, value in self.network.state_dict().items()}
        self.network.load_state_dict(best[1])
        return self

    @torch.no_grad()
    def transform(self, case):
        return self._logits(*self._inputs(case)).softmax(1)[0].numpy()

    def _inputs(self, case):
        logits, image = (
            torch.tensor(np.array(one, np.float32, order="C"))[None] for one in (case.predictions, case.image)
        )
        return logits, torch.cat([logits.log_softmax(1) / 5, (image - image.mean()) / image.std()], dim=1)

    def _logits(self, logits, channels):
        # With two in the batch, torch takes its quick convolution.
        return logits / (nn.functional.softplus(self.network(channels.expand(2, *channels.shape[1:]))[:1] + 1) + 1e-3)

    def _loss(self, logits, channels, labels):
        return nn.functional.cross_entropy(self._logits(logits, channels), labels, ignore_index=255)


def forward_seconds(name, cases):
    """Of the U-Net that made the logits."""
    spec = importlib.util.spec_from_file_location("predict", SHARED / "networks/predict.py")
    spec.loader.exec_module(predict := importlib.util.module_from_spec(spec))
    network = predict.network(name)
    return timed(lambda: [predict.logits(network, case.image) for case in cases], 0)[0]


def with_images():
    columns = "raw", "spatial", "local temperature", "`NeuralScaling`", "its `fit`", "`transform` adds", "U-Net"
    table("Test NLL with the images, and the top class kept", "set", *columns)
    fits = {}
    for name in ("hippocampus", "camvid"):
        train, test, start = cases_of(f"{name}/calibration"), cases_of(f"{name}/test"), time.perf_counter()
        neural = fits[name] = cb.NeuralScaling().fit(train)
        took, base = time.perf_counter() - start, cb.SpatialScaling().fit(train)
        losses = (f"{nll(one, test):.4f}" for one in (None, base, LocalTemperature().fit(train), neural))
        own, of_base = (timed(lambda one=one, test=test: one.transform(test))[0] for one in (neural, base))
        added = seconds(own - of_base) if neural.has_network_ else "no network"
        row(name, *losses, seconds(took), added, seconds(forward_seconds(name, test)))
    table("The same calibrator on shifted hippocampus scans", "shift", "raw", "`NeuralScaling`")
    for shift in SHIFTS:
        row(shift, *(f"{nll(one, cases_of(f'shifted/{shift}')):.4f}" for one in (None, fits["hippocampus"])))


def few_images():
    table("Test NLL over raw, by default with images, on few CamVid images, 3 draws each", "images", "worst")
    train, test, rng = cases_of("camvid/calibration"), cases_of("camvid/test"), np.random.default_rng(2027)
    for count in (1, 3, 8):
        draws = ([train[index] for index in sorted(rng.choice(len(train), count, replace=False))] for _ in range(3))
        row(count, f"{max(nll(cb.AutoCalibrator().fit(cases), test) for cases in draws) / nll(None, test):.3f}")


class EachThenMean:
    def __init__(self, calibrator, members):
        self.calibrator, self.members = calibrator, [{case.name: case for case in member} for member in members]

    def transform(self, case):
        return np.mean([self.calibrator.transform(member[case.name]) for member in self.members], axis=0)


def five_folds():
    table("Five folds", "calibrator", "test NLL", "voxels moved from the mean's segmentation")
    if not (root := outputs() / "folds").exists():
        run([sys.executable, SHARED / "networks/predict.py", outputs(), "folds"])
    paths = {split: [root / f"fold_{fold}/{split}/logits" for fold in range(5)] for split in ("calibration", "test")}
    train, test = (cases_of(f"hippocampus/{split}", own[0], members=own[1:]) for split, own in paths.items())
    out_of_fold = cb.AutoCalibrator().fit(cb.read_cases(*folders("folds/out_of_fold")))
    row("none", f"{nll(None, test):.4f}", 0)
    for title, calibrator in {
        "fitted on the mean": cb.SpatialScaling().fit(train),
        "the same with the images": cb.AutoCalibrator().fit(train),
        "fitted out of fold, and applied to the mean": out_of_fold,
        "the same applied to each fold, then averaged": EachThenMean(
            out_of_fold, [cases_of("hippocampus/test", path) for path in paths["test"]]
        ),
    }.items():
        moved = sum((calibrator.transform(case).argmax(0) != case.predictions.argmax(0)).sum() for case in test)
        row(title, f"{nll(calibrator, test):.4f}", f"{moved:,}")


def two_raters():
    table("Mean NLL over two raters of retinal vessels", "raw", "top class kept", "free")
    root = SHARED / "retina"
    cases = list(cb.read_cases(root / "maps", root / "rater_1", root / "masks", raters=[root / "rater_2"]))
    fits = (cb.AutoCalibrator(input_type="probs", preserve=kept).fit(cases[::2]) for kept in ("argmax", None))
    kept, free = (cb.evaluate(cases[1::2], calibrator=fit) for fit in fits)
    row(*(f"{stage['nll']:.4f}" for stage in (kept.before, kept.after, free.after)))


BENCHMARKS = [with_images, few_images, five_folds, two_raters] if SHARED.exists() else []
