"""Parallel ports of small models. Each of two processes runs this file, and prints what `locate` says of them."""

import copy
import json
import sys
from collections import OrderedDict

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from model_zoo import llama, transformer
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import lastbit


class Reduced(torch.autograd.Function):
    """Sums over the ranks, so many times in the forward pass and so many in the backward pass."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward_count = backward
        return summed(x, forward)

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient, ctx.backward_count), None, None


def summed(x, times):
    x = x.clone()
    for _ in range(times):
        dist.all_reduce(x)
    return x


class ShardedMLP(nn.Module):
    """As Megatron has it: plain shards, a fused first product, and its own collectives."""

    def __init__(self, mlp, forward=1, backward=1):
        super().__init__()
        rank, self.counts = dist.get_rank(), (forward, backward)
        gate, up = (x.weight.data.chunk(2)[rank] for x in (mlp.gate_proj, mlp.up_proj))
        self.first = nn.Parameter(torch.cat((gate, up)))
        self.second = nn.Parameter(mlp.down_proj.weight.data.chunk(2, 1)[rank].clone())

    def forward(self, x):
        gate, up = F.linear(Reduced.apply(x, 0, self.counts[1]), self.first).chunk(2, -1)
        return Reduced.apply(F.linear(F.silu(gate) * up, self.second), self.counts[0], 0)


def by_hand(**counts):
    def change(model, _):
        for nth, layer in enumerate(model.model.layers):
            layer.mlp = ShardedMLP(layer.mlp, **(counts if nth else {}))
        return model

    return change


def by_dtensor(model, mesh):
    plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


def by_tokens(model, mesh):
    """Between the blocks' products, each rank has half of the tokens, as plain tensors."""
    plan = {"embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))}
    plan |= {"norm": SequenceParallel(use_local_output=True), "up": ColwiseParallel(input_layouts=Shard(1))}
    return parallelize_module(model, mesh, plan | {"down": RowwiseParallel()})


def token_wise():
    layers = {"embed": nn.Embedding(50, 16), "norm": nn.LayerNorm(16), "up": nn.Linear(16, 32), "act": nn.GELU()}
    return nn.Sequential(OrderedDict(**layers, down=nn.Linear(32, 16))), (torch.randint(50, (2, 8)),)


def experts():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(
        vocab_size=64, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval(), (torch.randint(64, (2, 9)),)


def sharded(divisor=None, dtype=None, eps=None):
    def change(model, mesh):
        model.model.norm.variance_epsilon = eps or model.model.norm.variance_epsilon
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
        if divisor:
            model.model.layers[1].set_gradient_divide_factor(divisor)
            model.model.layers[1].set_force_sum_reduction_for_comms(True)
        return model

    return change


def replicated(reduces=True, hook=None):
    def unreduced(_, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    def change(model, _):
        model = nn.parallel.DistributedDataParallel(model)
        if hook or not reduces:
            model.register_comm_hook(None, hook or unreduced)
        return model

    return change


# The model, how it is made parallel, and whether each rank has inputs of its own.
PORTS = {
    "dtensor": (llama, by_dtensor, False),
    "by hand": (llama, by_hand(), False),
    "by hand in bfloat16": (llama, lambda model, mesh: by_hand()(model, mesh).bfloat16(), False),
    "by tokens": (token_wise, by_tokens, False),
    "fsdp of experts": (experts, sharded(), True),
    "fsdp": (llama, sharded(), True),
    "fsdp in bfloat16": (llama, sharded(dtype=torch.bfloat16), True),
    "ddp": (transformer, replicated(), True),
    "ddp in float16": (transformer, replicated(hook=fp16_compress_hook), True),
    "no forward all-reduce": (llama, by_hand(forward=0), False),
    "two forward all-reduces": (llama, by_hand(forward=2), False),
    "no backward all-reduce": (llama, by_hand(backward=0), False),
    "two backward all-reduces": (llama, by_hand(backward=2), False),
    "fsdp sums": (llama, sharded(divisor=1), True),
    "ddp does not reduce": (transformer, replicated(reduces=False), False),
    "fsdp with another epsilon": (llama, sharded(eps=1e-5), True),
}


def trained_under_watch(mesh):
    """Whether it passes, and whether a watched step and the next are those of a model that nobody watches."""
    weights = []
    for is_watched in (True, False):
        torch.manual_seed(0)
        model, (tokens,) = llama()
        original = copy.deepcopy(model)
        optimizer = torch.optim.AdamW(sharded()(model, mesh).parameters())

        def step():
            model(tokens, labels=tokens).loss.backward()  # noqa: B023
            optimizer.step()  # noqa: B023

        if is_watched:
            assert lastbit.locate(model, original, tokens, grad=True).passed
            with lastbit.watch(model) as watched:
                step()
        else:
            step()
        step()
        weights.append([x.full_tensor().tolist() for x in model.parameters()])
    return {"passed": watched.passed and weights[0] == weights[1], "faults": [], "text": repr(watched)}


def main(store, rank, *names):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
    mesh, results = dist.device_mesh.init_device_mesh("cpu", (2,)), {}
    for name in names or PORTS:
        build, change, has_own_inputs = PORTS[name]
        torch.manual_seed(0)
        original, (tokens,) = build()
        tokens = tokens.chunk(2)[int(rank)] if has_own_inputs else tokens
        where = lastbit.locate(change(copy.deepcopy(original), mesh), original, tokens, grad=True)
        faults = [(x.path, x.phase, x.reason) for x in where.faults]
        results[name] = {"passed": where.passed, "faults": faults, "text": repr(where)}
    results["watch"] = trained_under_watch(mesh)
    print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
