"""A float16 matrix product with a float32 result, as a task for `lastbit check` and `lastbit explain`."""

import torch


class Model(torch.nn.Module):
    def forward(self, a, b):
        return a.float() @ b.float()


def get_inputs():
    return [torch.randn(32, 512).half(), torch.randn(512, 32).half()]


def get_init_inputs():
    return []
