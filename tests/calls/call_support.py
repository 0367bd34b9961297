import torch

import lastbit


def verdict(*arguments, **options):
    return lastbit.check(*arguments, **options).verdict


def kinds(result):
    return [finding.kind for finding in result.findings]


def with_backward(forward, backward):
    """`backward` takes the upstream gradient and then the inputs."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, upstream):
            return backward(upstream, *ctx.saved_tensors)

    return Function.apply
