"""Writes the files in this folder with nnU-Net 2.8.1's and MONAI 1.6's own writers, from made-up cases.

Neither is a dependency of the tests. To write them again: `pip install nnunetv2 monai`, then `python make.py`.
`truth.npz` holds the arrays that went in, as (C, Z, Y, X) and (Z, Y, X).
"""

import json
from pathlib import Path

import monai
import numpy as np
import SimpleITK
import torch
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from PIL import Image
from scipy.ndimage import gaussian_filter

HERE = Path(__file__).parent
LABELS = {"background": 0, "organ": 1, "tumour": 2}
SETS = {
    "nrrd": (".nrrd", "SimpleITKIO", 3),
    "mha": (".mha", "SimpleITKIO", 3),
    "gipl": (".gipl", "SimpleITKIO", 3),
    "mha_reoriented": (".mha", "SimpleITKIOWithReorient", 3),
    "nifti_2d": (".nii.gz", "SimpleITKIO", 2),
    "tif_3d": (".tif", "Tiff3DIO", 3),
    "tif_2d": (".tif", "NaturalImage2DIO", 2),
    "png": (".png", "NaturalImage2DIO", 2),
    "bmp": (".bmp", "NaturalImage2DIO", 2),
}
RESAMPLING = {"is_seg": False, "order": 1, "order_z": 0, "force_separate_z": None}


def made_up(shape):
    rng = np.random.default_rng(0)
    smooth = gaussian_filter(rng.standard_normal((3, *shape)), (0, 1, 2, 2))
    logits = np.round(6 * smooth / smooth.std()).astype(np.float32) + np.float32([0.2, 0.1, 0])[:, None, None, None]
    return logits, (logits / 2 + rng.gumbel(size=logits.shape)).argmax(0).astype(np.uint8)


def write_nnunet(name, ending, reader, logits, labels):
    folder, flat = HERE / "nnunet" / name, len(labels) == 1
    for part in ("predictions", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    configuration = {
        "spacing": [2.5, 0.9, 0.8],
        "architecture": {},
        "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
        "resampling_fn_probabilities_kwargs": RESAMPLING,
    }
    plans = {"image_reader_writer": reader, "transpose_forward": [0, 1, 2], "transpose_backward": [0, 1, 2]}
    manager = PlansManager(plans | {"label_manager": "LabelManager", "configurations": {"3d": configuration}})
    io, path = manager.image_reader_writer_class(), str(folder / "labels" / f"case{ending}")
    properties = {"spacing": [2.5, 0.9, 0.8]}
    if reader.startswith("SimpleITK"):
        image = SimpleITK.GetImageFromArray(labels[0] if flat else labels)
        image.SetSpacing([0.8, 0.9, 2.5][: image.GetDimension()])
        image.SetOrigin([5, -3, 8][: image.GetDimension()])
        if "Reorient" in reader:
            image.SetDirection(np.diag([-1.0, -1, 1]).ravel())
            image = SimpleITK.DICOMOrient(image, "PIL")
        SimpleITK.WriteImage(image, path)
        seen, properties = io.read_seg(path)
        assert (seen[0] == labels).all()
    io.write_seg(labels, path, properties)
    # The network saw all but the first two rows.
    box = [[0, labels.shape[0]], [2, labels.shape[1]], [0, labels.shape[2]]]
    cropping = {
        "shape_before_cropping": labels.shape,
        "shape_after_cropping_and_before_resampling": labels[:, 2:].shape,
        "bbox_used_for_cropping": box,
    }
    dataset = {"labels": LABELS, "file_ending": ending}
    stem = str(folder / "predictions" / "case")
    network = torch.tensor(logits[:, :, 2:])
    export_prediction_from_logits(
        network, properties | cropping, manager.get_configuration("3d"), manager, dataset, stem, True
    )
    (folder / "predictions" / "dataset.json").write_text(json.dumps(dataset))
    (folder / "predictions" / "plans.json").write_text(json.dumps(plans))


def write_monai(flat, volume):
    transforms, folder = monai.transforms, HERE / "monai"
    for part in ("2d", "cropped", "resampled"):
        (folder / part / "labels").mkdir(parents=True, exist_ok=True)
    Image.fromarray(flat[1][0]).save(folder / "2d/labels/case.png")
    image = SimpleITK.GetImageFromArray(volume[1])
    image.SetSpacing([0.8, 0.9, 2.5])
    image.SetOrigin([5, -3, 8])
    for part in ("cropped", "resampled"):
        SimpleITK.WriteImage(image, str(folder / part / "labels/case.nii.gz"))
    crop = transforms.SpatialCrop(roi_start=(2, 3, 1), roi_end=(11, 14, 5))
    steps = {
        "2d": (flat[0][:, 0].transpose(0, 2, 1), transforms.Identity()),
        "cropped": (volume[0].transpose(0, 3, 2, 1), crop),
        "resampled": (volume[0].transpose(0, 3, 2, 1), transforms.Compose([crop, transforms.Spacing((1.6, 1.8, 2.5))])),
    }
    for part, (logits, step) in steps.items():
        loaded = transforms.LoadImage(ensure_channel_first=True)(next((folder / part / "labels").iterdir()))
        output = step(monai.data.MetaTensor(torch.tensor(logits.copy()), meta=loaded.meta))
        transforms.SaveImage(folder / part / "predictions", resample=False, print_log=False)(output)


if __name__ == "__main__":
    cases = {2: made_up((1, 22, 18)), 3: made_up((5, 14, 12))}
    truth = {
        f"{name}_{axes}d": array
        for axes in cases
        for name, array in zip(("logits", "labels"), cases[axes], strict=True)
    }
    np.savez_compressed(HERE / "truth.npz", **truth)
    for name, (ending, reader, axes) in SETS.items():
        write_nnunet(name, ending, reader, *cases[axes])
    write_monai(cases[2], cases[3])
