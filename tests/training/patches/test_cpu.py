"""What makes a model fast on a CPU changes none of its numbers."""

import os
import subprocess
import sys

import pytest
import torch

from rubric_rm.training.patches.cpu import linear_on_onednn


@pytest.mark.parametrize("shape", [(2, 5, 8), (3, 8), (8,), (0, 8)])
@pytest.mark.parametrize(("bias", "frozen"), [(True, False), (False, False), (False, True)])
def test_onednn_gives_a_linear_layer_the_same_outputs_and_gradients(shape, bias, frozen):
    layer, rows = torch.nn.Linear(8, 6, bias).requires_grad_(not frozen), torch.randn(shape, requires_grad=True)
    trained = [rows, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    outputs = layer(rows), linear_on_onednn(layer.forward, layer, (rows,), {})
    expected, found = ([output, *torch.autograd.grad(output.square().sum(), trained)] for output in outputs)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("given", "spins"), [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "passive"}, "None")]
)
def test_threads_spin_only_briefly_unless_the_user_has_chosen(given, spins):
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    code = "import os, sys, rubric_rm; print('torch' in sys.modules, os.environ.get('GOMP_SPINCOUNT'))"
    said = subprocess.check_output([sys.executable, "-c", code], env=inherited | given, text=True)
    assert said.split() == ["False", spins]
