import paddle
import pytest
import torch
from model_zoo import kinds, paths, transformer
from paddle import nn

import lastbit


class Attention(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.scale = (width // 2) ** -0.5

    def forward(self, x, mask):
        layers = (self.query, self.key, self.value)
        q, k, v = (layer(x).reshape([0, 0, 2, -1]).transpose([0, 2, 1, 3]) for layer in layers)
        weights = nn.functional.softmax(paddle.matmul(q * self.scale, k, transpose_y=True) + mask)
        return self.out((weights @ v).transpose([0, 2, 1, 3]).flatten(2))


class Block(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.up, self.act, self.down = nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)

    def forward(self, x, mask):
        x = x + self.attn(self.norm1(x), mask)
        return x + self.down(self.act(self.up(self.norm2(x))))


class Port(nn.Layer):
    """It has other names and another nesting than the original."""

    def __init__(self, original, width=16):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.layers = nn.LayerList(Block(width) for _ in original.blocks)
        self.head = nn.Linear(width, 50)
        for (name, own), weight in zip(self.named_parameters(), original.parameters(), strict=True):
            own.set_value((weight if name == "embed.weight" else weight.t()).detach().contiguous().numpy())
        self.eval()

    def forward(self, tokens):
        x, mask = self.embed(tokens), paddle.triu(paddle.full([tokens.shape[1]] * 2, -1e9), 1)
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x)


def test_a_right_port_passes_with_its_gradients():
    original, inputs = transformer()
    where = lastbit.locate(Port(original), original, inputs, grad=True)
    assert where.passed, where
    assert where.unpaired == ((), ("blocks.0.mlp", "blocks.0.mlp.2", "blocks.1.mlp", "blocks.1.mlp.2"))
    (head,) = (part for part in where.parts if part.path == "head")
    assert "grad_weight" in [output["name"] for output in head._outcome.record["outputs"]]


def not_transposed(port):
    weight = port.layers[1].attn.out.weight
    weight.set_value(weight.numpy().T.copy())


@pytest.mark.parametrize(
    ("change", "place", "kind"),
    [
        (lambda port: setattr(port.layers[1].norm2, "_epsilon", 1e-6), "layers.1.norm2", "edit"),
        (lambda port: setattr(port.layers[0].attn, "scale", 0.37), "layers.0.attn", "edit"),
        (lambda port: setattr(port.layers[0].act, "_approximate", True), "layers.0.act", "edit"),
        (not_transposed, "layers.1.attn.out", "weights"),
    ],
)
def test_a_bug_is_placed(change, place, kind):
    original, inputs = transformer()
    change(port := Port(original))
    where = lastbit.locate(port, original, inputs)
    assert (paths(where), kind in kinds(where.first)) == ([place], True), where


def test_running_statistics_have_other_names_and_are_left_alone():
    original = torch.nn.Sequential(torch.nn.BatchNorm2d(3))
    port, x = nn.Sequential(nn.BatchNorm2D(3)), torch.randn(4, 3, 5, 5) + 1
    assert (where := lastbit.locate(port, original, x)).passed, where
    assert port[0]._mean.tolist() == [0, 0, 0]
    port[0]._variance.set_value(paddle.full([3], 2.0))
    port.eval()
    assert "0._variance differs" in lastbit.locate(port, original.eval(), x).first.findings[0].evidence
