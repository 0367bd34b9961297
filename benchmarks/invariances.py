"""`invariance` on a pretrained model, as it is and with operators that add in a fixed order."""

import torch
import torch.nn.functional as F
from models import TEXT, timed
from timing import heading, row
from torch import nn

import lastbit

LANGUAGE_MODEL, TOKENS, TILE = "HuggingFaceTB/SmolLM2-135M", 16, 16


class TiledLinear(nn.Linear):
    """Every product has the same shape, so the library takes the same kernel."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2)
        tiles = F.pad(rows, (0, 0, 0, -len(rows) % TILE)).split(TILE)
        return torch.cat([F.linear(tile, self.weight) for tile in tiles])[: len(rows)].unflatten(0, x.shape[:-1])


def attention_by_query(module, query, key, value, attention_mask, scaling, **_):
    """Each query by itself, on just the keys that it may see."""
    output = query.new_zeros(query.shape).transpose(1, 2)
    for nth, (queries, keys, values) in enumerate(zip(query, key, value, strict=True)):
        for place, own in enumerate(queries.unbind(1)):
            seen = torch.arange(keys.shape[1] - queries.shape[1] + place + 1)
            seen = seen if attention_mask is None else (attention_mask[nth, 0, place] == 0).nonzero()[:, 0]
            scores = own.unflatten(0, (len(keys), -1)).contiguous() @ keys[:, seen].mT * scaling
            output[nth, place] = (scores.softmax(-1) @ values[:, seen]).flatten(0, 1)
    return output.contiguous(), None


def with_fixed_orders(model: nn.Module) -> None:
    import transformers
    from transformers.masking_utils import AttentionMaskInterface, eager_mask

    transformers.AttentionInterface.register("by_query", attention_by_query)
    AttentionMaskInterface.register("by_query", eager_mask)
    model.set_attn_implementation("by_query")
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = TiledLinear


def invariances(verbose: bool) -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(TEXT, return_tensors="pt").input_ids
    heading(
        "SmolLM2-135M in float32",
        "Verdict",
        "Varies, and the batches at which bits change",
        "Gap",
        "Time",
        "Processor time",
    )
    for name, change in (("As it is", lambda _: None), ("With fixed orders", with_fixed_orders)):
        change(model)
        same, wall, cpu = timed(lambda: lastbit.invariance(model, tokens[:, :TOKENS]))
        kinds = dict.fromkeys(f"{x.op} in {x.kind} {list(x.thresholds) or ''}".strip() for x in same.parts)
        row(name, same.verdict, "; ".join(kinds), f"{same.gap:.2g}", f"{wall:.0f} s", f"{cpu:.0f} s")
        if verbose:
            print(same)
