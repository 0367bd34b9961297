"""The gradients of a Paddle layer's parameters are judged."""

import pytest
import torch

import lastbit

paddle = pytest.importorskip("paddle")


class Port(paddle.nn.Layer):
    def __init__(self, original, frozen_share=0.0):
        super().__init__()
        self.dense, self.norm = paddle.nn.Linear(16, 16), paddle.nn.LayerNorm(16)
        self.frozen_share = frozen_share
        for ours, theirs in zip(self.parameters(), original.parameters(), strict=True):
            ours.set_value(theirs.detach().numpy().T.copy())

    def forward(self, x):
        weight = self.dense.weight
        weight = weight + self.frozen_share * (weight.detach() - weight)
        return self.norm(x @ weight + self.dense.bias)


@pytest.mark.parametrize("reference_framework", ["torch", "paddle"])
def test_a_wrong_gradient_of_a_parameter_is_found(reference_framework):
    original = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16))
    for weight in original[1].parameters():
        torch.nn.init.normal_(weight)
    reference = original if reference_framework == "torch" else Port(original)
    inputs, port = (paddle.to_tensor(torch.randn(24, 16).numpy()),), Port(original)
    weights = port.parameters()

    right = lastbit.check(port, reference, inputs, grad=True)
    assert right.passed, right
    assert len(right.outputs) == 1 + 2 * 5
    assert all(now is then and now.grad is None for now, then in zip(port.parameters(), weights, strict=True))

    wrong = lastbit.check(Port(original, frozen_share=0.01), reference, inputs, grad=True)
    name = "grad_0.weight" if reference_framework == "torch" else "grad_dense.weight"
    assert [output for output, verdict in wrong.outputs.items() if verdict == "wrong"] == [name, f"{name}_ones"]
