"""Ordinary tests, which all pass. `pytest examples/audit --lastbit-audit` says what they are worth."""

import numpy as np
import torch
import torch.nn.functional as F


def my_layer_norm(x):
    v = x.numpy().astype(np.float32)
    centred = v - v.mean(-1, keepdims=True)
    return torch.from_numpy(centred / np.sqrt(v.var(-1, ddof=1, keepdims=True) + 1e-5)).to(x.dtype)


def my_softmax(x):
    e = np.exp(x.numpy().astype(np.float32))
    return torch.from_numpy(e / e.sum(-1, keepdims=True)).to(x.dtype)


def test_layer_norm():
    torch.manual_seed(0)
    x = torch.randn(32, 64).half()
    torch.testing.assert_close(my_layer_norm(x), F.layer_norm(x, (64,)), atol=1e-2, rtol=1e-2)


def test_softmax():
    torch.manual_seed(0)
    x = torch.randn(4, 8192).half()
    torch.testing.assert_close(my_softmax(x), x.softmax(-1), atol=1e-2, rtol=1e-2)
