"""Sets of array files, written as users have them."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image
from scipy.special import softmax

import calibrant as cb
from calibrant.demo import synthetic

AFFINE = np.diag([-0.8, 0.9, 2.5, 1]) + np.eye(4, k=3) * 7
VOLUMES = [synthetic.segmentation(3, (20, 24 + 2 * case, 20), case) for case in range(4)]
IMAGES = [synthetic.segmentation(2, (48, 56), case) for case in range(4)]
FIT = ("fit", "pred", "labels", "-o", "cal.json")
APPLY = ("apply", "cal.json", "pred", "-o", "out")


def write(path, array, key="logits", affine=AFFINE):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name:
        nibabel.Nifti1Image(array, affine).to_filename(path)
    elif path.suffix in (".nrrd", ".mha"):
        # Like NIfTI's, the array is (X, Y, Z) or (X, Y, Z, C).
        image = SimpleITK.GetImageFromArray(array.swapaxes(0, 2), isVector=array.ndim == 4)
        image.SetSpacing(abs(np.diag(affine)[:3]).tolist())
        image.SetDirection(np.diag(np.sign(np.diag(affine)[:3]) * [-1, -1, 1]).ravel().tolist())
        image.SetOrigin((affine[:3, 3] * [-1, -1, 1]).tolist())
        SimpleITK.WriteImage(image, path)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, array, photometric="minisblack")
    elif path.suffix in (".png", ".bmp"):
        Image.fromarray(array.astype(np.uint8)).save(path)
    else:
        np.save(path, array) if path.suffix == ".npy" else np.savez_compressed(path, **{key: array})


def write_set(cases=VOLUMES, predictions="pred/c{}.npy", labels="labels/c{}.nii.gz", key="logits"):
    for index, (scores, truth) in enumerate(cases):
        write(predictions.format(index), scores, key)
        write(labels.format(index), truth, "labels")


def write_nnunet(labels, channels=None, reader="SimpleITKIO", affine=AFFINE, on_disk=np.transpose):
    """The layout of nnU-Net v2: arrays are (C, Z, Y, X), and images (X, Y, Z)."""
    for index, (logits, truth) in enumerate(VOLUMES):
        stem = f"pred/fold_{index % 2}/validation/c{index}"
        write(
            f"{stem}.npz",
            softmax(logits, axis=0) if channels is None else channels(softmax(logits, axis=0)),
            "probabilities",
        )
        write(f"{stem}.nii.gz", on_disk(logits.argmax(0).astype(np.uint8)), affine=affine)
        write(f"labels/c{index}.nii.gz", on_disk(np.where(np.arange(20) < 2, 3, truth).astype(np.uint8)), affine=affine)
        Path(f"{stem}.pkl").write_bytes(b"not to be unpickled")
    Path("pred/dataset.json").write_text(json.dumps({"labels": labels | {"ignore": 3}, "regions_class_order": [1, 2]}))
    Path("pred/plans.json").write_text(json.dumps({"image_reader_writer": reader}))


def expected_nll(cases=VOLUMES, **settings):
    return cb.ArgmaxPreservingMatrixScaling(**settings).fit([cb.Case(*case) for case in cases]).result_.nll_after


def fitted_nll(cli, *options, command=FIT):
    return pytest.approx(cli(*command, "--method", "cmsap", "--json", *options).json["nll_after"], rel=2e-5)
