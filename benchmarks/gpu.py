"""100 million voxels on a GPU, beside Fiducio on the same card."""

import functools

import fiducio
import torch

import calibrant as cb
from benchmarks import common
from benchmarks.softmax import METHODS, plain


def synchronised(function, *arguments):
    function(*arguments)
    torch.cuda.synchronize()


def gpu():
    if not torch.cuda.is_available():
        print("\nNo GPU here, so the GPU benchmark did not run.")
        return
    common.table(
        f"100M voxels of 4 classes on {torch.cuda.get_device_name()}, against Fiducio's L-BFGS",
        "method",
        "`fit`",
        "`transform`",
    )
    data = [torch.from_numpy(array).cuda() for array in common.segmentations(4, 4, (128, 128, 128))]
    logits, labels = (torch.cat([tensor] * 12) for tensor in data)
    for short, name in METHODS.items():
        both = plain(name, device="cuda"), getattr(fiducio, name)(optimizer="lbfgs", device="cuda")
        fits = [common.timed(functools.partial(synchronised, one.fit, logits, labels))[0] for one in both]
        maps = [common.timed(functools.partial(synchronised, one.transform, logits))[0] for one in both]
        common.row(short, common.versus(*fits), common.versus(*maps))
        nlls = [cb.negative_log_likelihood(one.transform(data[0]), data[1]) for one in both]
        if nlls[0] > nlls[1] * (1 + 1e-4):
            print(f"{short} ended with a higher NLL than Fiducio: {nlls}")


BENCHMARKS = [gpu]
