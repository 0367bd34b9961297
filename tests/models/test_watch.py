import copy
import json
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from model_zoo import convolutional, kinds, llama, transformer
from torch import nn

import lastbit


def training_step(model, inputs, optimizer):
    result = model(*inputs)
    logits = getattr(result, "logits", result).flatten(0, -2)
    F.cross_entropy(logits, torch.arange(len(logits)) % 5).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


@pytest.mark.parametrize(
    ("build", "optimizer"),
    [
        (convolutional, lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9)),
        (transformer, lambda weights: torch.optim.AdamW(weights, foreach=True)),
        (llama, torch.optim.Adam),
    ],
)
def test_a_training_step_passes_and_is_not_changed(build, optimizer):
    def trained(watching):
        torch.manual_seed(0)
        model, inputs = build()
        with watching(model.train()) as watched:
            training_step(model, inputs, optimizer(model.parameters()))
        return [x.tolist() for x in model.state_dict().values()], watched

    (weights, watched), plain = trained(lastbit.watch), trained(lambda _: torch.enable_grad())
    assert watched.passed, watched
    assert {part.phase for part in watched.parts} == {"forward", "backward", "optimizer"}
    assert weights == plain[0]


def test_each_distinct_call_is_judged_once():
    model = nn.Sequential(nn.Tanh(), nn.Tanh())
    x, y = torch.randn(5), torch.randn(6)
    with lastbit.watch(model) as watched:
        model(x), model(x), model(y)
    assert [(part.op, part.path) for part in watched.parts] == [("aten.tanh.default", "0")] * 2


def test_an_overflow_is_named_though_the_output_is_finite():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_ff=64, d_kv=8, num_layers=2, num_heads=4)
    model = transformers.T5EncoderModel(config).eval()
    dense = model.encoder.block[1].layer[1].DenseReluDense
    for layer in (dense.wi, dense.wo):
        layer.weight.data *= 256
    tokens, mask = torch.randint(64, (2, 12)), torch.arange(12) < torch.tensor([[12], [7]])
    with lastbit.watch(model.half()) as watched:
        output = model(tokens, attention_mask=mask).last_hidden_state
    first = watched.first
    assert output.isfinite().all() and not watched.passed
    assert (first.path, first.op, kinds(first)) == (
        "encoder.block.1.layer.1.DenseReluDense.wo",
        "aten.mm.default",
        ["overflow"],
    )
    assert "modeling_t5.py:" in first.source and "float16 ends at 65504" in first.reason


def test_a_nan_of_the_backward_pass_has_its_forward_line():
    class Length(nn.Module):
        def forward(self, x):
            return x.square().sum(-1).sqrt()

    model, x = nn.Sequential(nn.ReLU(), Length()), torch.tensor([[1.0, 2.0], [-1.0, -2.0]], requires_grad=True)
    with lastbit.watch(model) as watched:
        model(x).sum().backward()
    assert [(x.path, x.phase, x.op) for x in watched.faults] == [("1", "backward", "aten.div.Tensor")]
    assert watched.first.source == f"{__file__}:{Length.forward.__code__.co_firstlineno + 1}"


def test_adam_in_float16_divides_by_zero():
    model = nn.Sequential(nn.Linear(4, 4)).half()
    optimizer = torch.optim.Adam(model.parameters())
    with lastbit.watch(model) as watched:
        (model(torch.randn(2, 4).half()).sum() * 1e-4).backward()
        optimizer.step()
    assert (watched.first.path, watched.first.phase, watched.first.op) == ("0", "optimizer", "aten.addcdiv_.default")
    assert kinds(watched.first) == ["infinity"]


def test_masks_are_no_overflow_until_a_row_is_all_masked():
    scores, keep = torch.randn(3, 4).half() * 40, torch.ones(3, 4).tril().bool()
    with lastbit.watch(nn.Identity()) as watched:
        scores.masked_fill(~keep, -torch.inf).softmax(-1)
        (scores + ~keep * torch.tensor(-65504.0).half()).softmax(-1)
        (scores + keep.half().log()).softmax(-1)
    assert watched.passed, watched
    with lastbit.watch(nn.Identity()) as watched:
        scores.masked_fill(keep, -torch.inf)[:, :2].softmax(-1).sum()
    assert [(x.op, kinds(x)) for x in watched.faults] == [("aten._softmax.default", ["nan"])]


def test_a_wrong_kernel_is_caught_and_replays_alone(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return F.softplus(x)

    model, x = nn.Sequential(Model()), torch.randn(64)
    with torch.library._scoped_library("aten", "IMPL") as library, pytest.warns(UserWarning):
        library.impl("softplus", lambda x, *_: x.exp().log1p() * (1.001 if x.dtype == torch.float32 else 1), "CPU")
        with lastbit.watch(model) as watched:
            model(x)
    assert [(x.path, x.op, x.verdict) for x in watched.faults] == [("0", "aten.softplus.default", "wrong")]
    watched.save(tmp_path)
    command = json.loads((tmp_path / "results.jsonl").read_text())["reproduce"]
    run = subprocess.run([sys.executable, "-m", "lastbit", *command], capture_output=True, text=True)
    assert (run.returncode, "port is wrong" in run.stdout) == (1, True), run.stdout + run.stderr


def test_an_empty_block_is_no_pass_and_no_hook_stays():
    model = nn.Linear(2, 2)
    with lastbit.watch(model) as watched:
        pass
    assert not watched.passed and not model._forward_hooks and not model._forward_pre_hooks


def test_an_infinite_loss_is_traced_to_its_logarithm():
    with lastbit.watch(nn.Identity()) as watched:
        -(300 * torch.randn(8, 4)).softmax(-1).log()[:, 0].mean()
    assert [(x.op, kinds(x)) for x in watched.faults] == [("aten.log.default", ["infinity"])]


def scaled_step(scale, factor=1.0):
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", scale)
    with lastbit.watch(model) as watched:
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(torch.randn(8, 16)), torch.ones(8, 4)) * factor
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    return watched


def test_a_loss_scaler_may_overflow_and_prevents_an_underflow():
    assert (watched := scaled_step(2.0**22)).passed and "skipped as it should: 2" in repr(watched), watched
    assert (watched := scaled_step(2.0**16, 1e-6)).passed, watched
    assert [(x.phase, kinds(x)) for x in scaled_step(1.0, 1e-6).faults] == [("backward", ["underflow"])]


class Kahan(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            rest = self.state[weight].setdefault("rest", torch.zeros_like(weight))
            rest.add_(weight.grad, alpha=-1e-6)
            before = weight.clone()
            weight.add_(rest)
            rest.add_(before.sub_(weight))


@pytest.mark.parametrize(
    ("optimizer", "is_lost"),
    [
        (lambda weights: torch.optim.AdamW(weights, 1e-5), True),
        (lambda weights: torch.optim.AdamW(weights, 1e-5, foreach=True), True),
        (lambda weights: torch.optim.AdamW(weights, 1e-5, fused=True), True),
        (lambda weights: torch.optim.AdamW(weights, 1e-2), False),
        (lambda weights: Kahan(weights, {}), False),
    ],
)
def test_updates_that_rounding_loses(optimizer, is_lost):
    model = nn.Sequential(nn.Linear(32, 32)).bfloat16()
    model(torch.randn(4, 32).bfloat16()).square().mean().backward()
    with lastbit.watch(model) as watched:
        optimizer(model.parameters()).step()
    lost = [x for x in watched.faults if kinds(x) == ["lost_updates"]]
    assert [(x.path, x.phase, x.verdict) for x in lost] == [("0", "optimizer", "lossy")] * is_lost, watched
    assert all(int(re.search(r"(\d+)% never move", x.reason)[1]) > 95 for x in lost)


def test_workers_copies_and_memory_are_left_alone(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4))
    with lastbit.watch(model) as watched, lastbit.record(model, tmp_path):
        for (x,) in torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(torch.ones(4, 4)), 2, num_workers=1, timeout=60
        ):
            model(x)
        average = copy.deepcopy(model)
    assert watched.passed and vars(average[0]).keys() == vars(nn.Linear(4, 4)).keys() and not average._forward_hooks
    assert model[0].weight.untyped_storage().resizable()
