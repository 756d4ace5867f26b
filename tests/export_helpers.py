"""Helpers for the tests that need onnxruntime."""

import sys

import pytest
import torch


def import_onnxruntime():
    """Return the onnxruntime module. Skip the test on a Python version for which pyproject.toml omits it."""
    if sys.version_info >= (3, 15):
        return pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    import onnxruntime

    return onnxruntime


def create_onnx_session(module, example_inputs, dynamic_shapes):
    onnxruntime = import_onnxruntime()
    program = torch.onnx.export(
        module.eval(), example_inputs, dynamic_shapes=dynamic_shapes, dynamo=True, verbose=False
    )
    return onnxruntime.InferenceSession(program.model_proto.SerializeToString())
