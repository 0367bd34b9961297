"""`locate` and `watch` on pretrained models, which are downloaded by name. Each row runs in a process of its own."""

import copy
import multiprocessing
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from serving import BUGS, ServedLlama
from timing import heading, row
from torch import nn

import lastbit

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "When two kernels disagree, the first question is which of them is nearer the truth, and the second is why. "


def timed(run: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, and seconds on the clock and of the processors."""
    wall, cpu = time.perf_counter(), time.process_time()
    return run(), time.perf_counter() - wall, time.process_time() - cpu


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def answer(result: lastbit.ModelResult) -> str:
    if result.passed:
        return f"passes, {len(result.parts)} parts"
    first = " ".join(filter(None, (result.first.path, result.first.op)))
    return f"{len(result.faults)} at fault, {len(result.unjudged)} unjudged, first {first}"


def locating(layers: int, faulty: int | None) -> None:
    import transformers

    original = transformers.AutoModelForCausalLM.from_pretrained(
        LANGUAGE_MODEL, dtype=torch.bfloat16, attn_implementation="eager"
    )
    del original.model.layers[layers:]
    tokens = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(TEXT * 8, return_tensors="pt").input_ids[
        :, :128
    ]
    port = copy.deepcopy(original)
    port.set_attn_implementation("sdpa")
    if faulty is not None:
        port.model.layers[faulty].self_attn.scaling *= 1.05
    before = peak()
    where, wall, cpu = timed(lambda: lastbit.locate(port, original, tokens))
    name = f"{layers} layers" + ("" if faulty is None else f", scale 5% off in layer {faulty}")
    row(name, answer(where), f"{wall:.0f} s", f"{cpu:.0f} s", f"{peak():.2f} GiB", f"{peak() - before:.2f} GiB")


def serving(layers: int, has_bugs: bool) -> None:
    """A port in a server's layout, and each of its planted bugs."""
    import transformers

    original = transformers.AutoModelForCausalLM.from_pretrained(
        LANGUAGE_MODEL, dtype=torch.float32, num_hidden_layers=layers
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    inputs = dict(tokenizer([TEXT, TEXT[:60], TEXT[27:]], padding=True, padding_side="right", return_tensors="pt"))
    bugs = BUGS if has_bugs else {}
    for name, (change, place) in {"no bug": (lambda _: None, None), **bugs}.items():
        change(port := ServedLlama(original, torch.bfloat16))
        where, wall, cpu = timed(lambda: lastbit.locate(port, original, inputs))
        is_right = [fault.path for fault in where.faults] == [place] if place else where.passed
        row(f"{layers} layers, {name}", answer(where), "yes" if is_right else "NO", f"{wall:.0f} s", f"{cpu:.0f} s")


class Block(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        stride = width // before
        self.conv1, self.bn1 = nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1, self.fc = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.Linear(512, 1000)
        for nth, width in enumerate((64, 128, 256, 512), 1):
            self.add_module(f"layer{nth}", nn.Sequential(Block(max(width // 2, 64), width), Block(width, width)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def training(name: str, model: nn.Module, optimizer: torch.optim.Optimizer, loss: Callable[[], torch.Tensor]) -> None:
    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def watched_step() -> lastbit.ModelResult:
        with lastbit.watch(model) as watched:
            step()
        return watched

    step()
    _, plain_wall, plain_cpu = min((timed(step) for _ in range(3)), key=lambda times: times[1])
    watched, wall, cpu = timed(watched_step)
    row(name, answer(watched), f"{plain_wall:.2f} s", f"{wall / plain_wall:.1f} times", f"{cpu / plain_cpu:.1f} times")


def resnet() -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model, images = ResNet18(), torch.randn(4, 3, 224, 224)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    training("resnet18, 4 images, SGD", model, optimizer, lambda: F.cross_entropy(model(images), torch.arange(4)))


def gpt2() -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(TEXT * 8, return_tensors="pt")
    tokens, optimizer = tokens.input_ids[:, :128], torch.optim.AdamW(model.parameters(), 1e-5)
    training("distilgpt2, 128 tokens, AdamW", model, optimizer, lambda: model(tokens, labels=tokens).loss)


def t5(factor: int) -> None:
    import transformers

    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    tokens = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")(TEXT, return_tensors="pt").input_ids
    for block in model.encoder.block:
        block.layer[1].DenseReluDense.wi.weight.data *= factor
    with lastbit.watch(model.half()) as watched, torch.no_grad():
        is_finite = bool(model(tokens).last_hidden_state.isfinite().all())
    row(
        f"t5-small's encoder in float16, wi times {factor}; output {'finite' if is_finite else 'not finite'}",
        answer(watched),
        "",
        "",
        "",
    )


def seeded(function: Callable[..., None], *arguments: Any) -> None:
    torch.manual_seed(0)
    function(*arguments)


def alone(*call: Any) -> None:
    process = multiprocessing.get_context("spawn").Process(target=seeded, args=call)
    process.start()
    process.join()


def served() -> None:
    heading("SmolLM2-135M as it is served", "Result", "As planted", "Time", "Processor time")
    for layers, has_bugs in ((30, False), (3, True)):
        alone(serving, layers, has_bugs)


def models() -> None:
    heading("SmolLM2-135M", "Result", "Time", "Processor time", "Peak memory", "Beyond the models")
    for layers, faulty in ((30, None), (30, 17), (8, None)):
        alone(locating, layers, faulty)
    heading("Watched", "Result", "Plain step", "Cost", "In processor time")
    for call in ((resnet,), (gpt2,), (t5, 1), (t5, 256)):
        alone(*call)
