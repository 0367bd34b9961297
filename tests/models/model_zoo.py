"""Small models, and ways to make a port of one."""

import copy

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import lastbit


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.scale = (width // 2) ** -0.5

    def heads(self, x):
        return [layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v)]

    def forward(self, x, mask=None):
        q, k, v = self.heads(x)
        scores = q @ k.mT * self.scale
        scores = scores if mask is None else scores + mask
        return self.o((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(2 * width, width))

    def forward(self, x, mask):
        x = x + self.attention(self.norm1(x), mask)
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, width=16, depth=2):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 50)

    def mask(self, x):
        return torch.full((x.shape[1],) * 2, torch.finfo(x.dtype).min, dtype=x.dtype).triu(1)

    def forward(self, tokens):
        x = self.embed(tokens)
        mask = self.mask(x)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


class Residual(nn.Module):
    """It works in place, and calls one module twice."""

    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.bn1, self.bn2, self.relu = nn.BatchNorm2d(width), nn.BatchNorm2d(width), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


class Experts(nn.Module):
    def __init__(self, width=16, count=8):
        super().__init__()
        self.router = nn.Parameter(torch.randn(width, count) / 8)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def scores(self, x):
        return (x @ self.router).sigmoid()

    def forward(self, x):
        weights, chosen = self.scores(x).topk(2)
        y = torch.zeros_like(x)
        for nth, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == nth)
            y = y.index_add(0, rows, expert(x[rows]) * weights[rows, places, None].to(x.dtype))
        return y


def trained(model, dtype=torch.float32):
    """Norms that are still ones and zeros hide bugs."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:
                tensor += 0.3 * torch.rand_like(tensor)
    return model.to(dtype).eval()


def transformer(dtype=torch.float32, **sizes):
    return trained(Transformer(**sizes), dtype), (torch.randint(50, (2, 9)),)


def convolutional(dtype=torch.float32):
    layers = (nn.Conv2d(3, 4, 3), Residual(4), nn.MaxPool2d(2), Residual(4), nn.Flatten(), nn.Linear(64, 5))
    return trained(nn.Sequential(*layers), dtype), (torch.randn(2, 3, 10, 10, dtype=dtype),)


def llama(dtype=torch.float32):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.15, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model, (torch.randint(64, (2, 9)),)


def fused_attention(module, causal=True):
    def forward(x, mask=None):
        y = F.scaled_dot_product_attention(*module.heads(x), is_causal=causal, scale=module.scale)
        return module.o(y.transpose(1, 2).flatten(2))

    return forward


def located(built, change, **options):
    original, inputs = built
    port = copy.deepcopy(original)
    change(port)
    return lastbit.locate(port, original, inputs, **options)


def setting(path, **values):
    def change(model):
        for name, value in values.items():
            setattr(model.get_submodule(path), name, value)

    return change


def running(path, make):
    """Gives a module the forward pass `make(module)`."""
    return lambda model: setting(path, forward=make(model.get_submodule(path)))(model)


def paths(where):
    return [fault.path for fault in where.faults]


def kinds(part):
    return [finding.kind for finding in part.findings]
