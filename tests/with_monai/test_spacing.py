"""The spacing of MONAI's own `MetaTensor`, as its reader and its loader produce it."""

import nibabel
import numpy as np
import torch
from helpers import volumes
from monai.data import DataLoader, Dataset
from monai.transforms import LoadImage

import calibrant as cb


def test_loader_gives_each_case_its_spacing_in_millimetres(tmp_path):
    logits, labels = volumes((12, 14, 10), 6)
    spacings = [(1.0, 1.0, 2.0), (0.5, 1.0, 4.0), (2.0, 0.5, 1.0)] * 2
    load_image = LoadImage(ensure_channel_first=True)
    tensors = []
    for index, spacing in enumerate(spacings):
        unit, scale = ("micron", 1000) if index % 2 else ("mm", 1)
        image = nibabel.Nifti1Image(np.moveaxis(logits[index], 0, -1), np.diag([*np.multiply(spacing, scale), 1]))
        image.header.set_xyzt_units(unit)
        image.to_filename(tmp_path / f"{index}.nii")
        tensors.append(load_image(tmp_path / f"{index}.nii"))
    loader = DataLoader(Dataset(list(zip(tensors, torch.tensor(labels), strict=True))), batch_size=4)

    cases = [cb.Case(*case[:2], spacing=case[2]) for case in zip(logits, labels, spacings, strict=True)]
    expected = np.stack(cb.SpatialScaling().fit(cases).transform(cases))
    reviewer = cb.Reviewer(cb.SpatialScaling()).fit(loader)
    batches = list(reviewer.transform(loader))
    np.testing.assert_allclose(np.concat([batch.numpy() for batch in batches]), expected, atol=1e-3)
    np.testing.assert_allclose(reviewer.transform(cb.Case(tensors[1])).numpy(), expected[1], atol=1e-3)
    for row in reviewer.review(loader).rows("per_structure"):
        index = int(row["case"].removeprefix("case_"))
        voxel_count = (logits[index].argmax(axis=0) == row["class"]).sum()
        np.testing.assert_allclose(row["volume_drawn"], voxel_count * np.prod(spacings[index]) / 1000)
