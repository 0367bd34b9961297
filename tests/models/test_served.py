import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from model_zoo import Experts, kinds, llama, located, paths, setting, trained, transformer
from serving import BUGS, RMSNorm, ServedLlama
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationInt8WeightConfig,
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)

import lastbit


def served(dtype=torch.bfloat16, layers=3, **options):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=layers, initializer_range=0.12, **sizes)
    original, tokens = trained(transformers.AutoModelForCausalLM.from_config(config)), torch.randint(64, (3, 14))
    # All prompts begin alike.
    tokens[:, :3] = tokens[0, :3]
    inputs = {"input_ids": tokens, "attention_mask": (torch.arange(14) < torch.tensor([[14], [9], [11]])).long()}
    return ServedLlama(original, dtype, **options), original, inputs


@pytest.mark.parametrize(("dtype", "decoded"), [(torch.bfloat16, 2), (torch.float32, 5), (torch.float16, 0)], ids=str)
def test_a_served_port_passes_and_keeps_its_cache(dtype, decoded):
    port, original, inputs = served(dtype, 2, decoded=decoded)
    where = lastbit.locate(port, original, inputs)
    assert where.passed and len(where.parts) == 19 and "recorded results" not in repr(where), where
    assert "ServedLlama against LlamaForCausalLM" in repr(where)
    assert not port.model.layers[1].self_attn.attn.kv_cache.any()


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_in_a_served_port_is_one_fault(name):
    (change, place), (port, original, inputs) = BUGS[name], served()
    change(port)
    where = lastbit.locate(port, original, inputs)
    assert (paths(where), where.unjudged) == ([place], ()), where
    assert "serving.py:" in where.first.source


def test_a_fused_norm_may_work_in_place():
    def in_place(norm, x, residual=None):
        if residual is None:
            return RMSNorm.forward(norm, x)
        y, total = RMSNorm.forward(norm, x, residual)
        return x.copy_(y), residual.copy_(total)

    port, original, inputs = served()
    for module in port.modules():
        if isinstance(module, RMSNorm):
            module.forward = functools.partial(in_place, module)
    assert (where := lastbit.locate(port, original, inputs, skip=["self_attn", "mlp"])).passed, where
    BUGS["a layer halves its residual"][0](port)
    assert paths(lastbit.locate(port, original, inputs, skip=["self_attn", "mlp"])) == ["model.layers.1"]


def test_a_module_whose_last_bits_change_from_run_to_run_is_still_probed():
    def change(model):
        model[0].forward = lambda x: x.clamp(max=20) * (1 + 2**-23 * torch.randint(2, x.shape))

    assert paths(located((nn.Sequential(nn.Hardtanh(-1e9, 1e9)), torch.randn(8, 16)), change)) == ["0"]


def test_rows_that_a_fused_weight_lacks_are_named():
    port, original, inputs = served(layers=1)
    port.model.layers[0].self_attn.qkv_proj.weight.data[64:96].normal_(0, 0.1)
    reason = lastbit.locate(port, original, inputs).first.reason
    assert reason.endswith("qkv_proj.weight lacks the original's model.layers.0.self_attn.k_proj.weight")


def test_only_the_last_tokens_may_be_left_with_logits():
    port, original, inputs = served(layers=1, decoded=0)
    for ends, passes in (([13, 22, 33], True), ([12, 21, 32], False)):
        port.forward = lambda ends=ends, **inputs: ServedLlama.forward(port, **inputs)[ends]
        where = lastbit.locate(port, original, inputs)
        assert (where.passed, where.faults) == (passes, ()), where


def test_a_result_that_is_padded_again_or_put_in_another_order():
    port, original, inputs = served(layers=1)

    def padded(input_ids, attention_mask, order=(0, 1, 2)):
        logits = ServedLlama.forward(port, input_ids, attention_mask).split(attention_mask.sum(1).tolist())
        return nn.utils.rnn.pad_sequence([logits[nth] for nth in order], batch_first=True)

    port.forward = padded
    assert (where := lastbit.locate(port, original, inputs)).passed, where
    port.forward = lambda **inputs: padded(**inputs, order=(0, 2, 1))
    assert paths(lastbit.locate(port, original, inputs)) == [""]


def test_decode_steps_with_hugging_faces_own_cache():
    def stepwise(model):
        def forward(tokens):
            results = [type(model).forward(model, tokens[:, :6], use_cache=True)]
            for place in range(6, 9):
                results.append(type(model).forward(model, tokens[:, place, None], None, None, results[-1][1]))
            return torch.cat([x.logits for x in results], 1)

        model.forward = forward

    built = llama(torch.bfloat16)
    assert (where := located(built, stepwise)).passed and len(where.parts) == 31, where
    place = "model.layers.1.self_attn"
    assert paths(located(built, lambda model: (stepwise(model), setting(place, scaling=0.37)(model)))) == [place]


class Fused(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.both = nn.Linear(16, 32)
        self.both.load_state_dict({k: torch.cat((x, second.state_dict()[k])) for k, x in first.state_dict().items()})

    def parts(self, x):
        return self.both(x).chunk(2, -1)

    def forward(self, x):
        gate, up = self.parts(x)
        return F.silu(gate) * up


class Split(Fused):
    def __init__(self):
        nn.Module.__init__(self)
        self.gate, self.up = nn.Linear(16, 16), nn.Linear(16, 16)

    def parts(self, x):
        return self.gate(x), self.up(x)


def test_the_gradients_of_fused_and_split_weights_are_judged():
    split, x = Split(), torch.randn(2, 5, 16)
    fused = Fused(split.gate, split.up)
    for port, original in ((fused, split), (split, fused)):
        assert (where := lastbit.locate(port, original, x, grad=True)).passed, where
    fused.parts = lambda x: F.linear(x, fused.both.weight.detach(), fused.both.bias).chunk(2, -1)
    assert lastbit.locate(fused, split, x, grad=True).first.phase == "backward"


def test_a_model_of_which_little_is_paired_is_no_pass_in_16_bits():
    class Opaque(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.weights, self.run = nn.ParameterList(model.parameters()), model.forward

        def forward(self, tokens):
            return self.run(tokens)

    original, inputs = transformer(torch.bfloat16)
    assert not lastbit.locate(Opaque(copy.deepcopy(original)), original, inputs).passed


def test_weights_that_no_input_reaches_are_compared():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.tower = nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), nn.Linear(8, 1)

        def forward(self, x):
            return self.experts[0](x) + self.experts[1](x)

    built = Routed(), torch.randn(4, 8)
    assert (where := located(built, lambda model: None)).passed and "experts.2, tower" in repr(where), where
    assert paths(located(built, lambda model: model.experts[2].reset_parameters())) == ["experts.2"]
    built[0].tower = nn.Linear(8, 800)
    assert "do not reach 97% of the weights (tower)" in located(built, lambda model: None).first.reason
    assert located(built, lambda model: None, skip="tower").passed


def test_an_idle_expert_among_stacked_weights_is_compared():
    class Stacked(Experts):
        def forward(self, x):
            weights, chosen = self.scores(x).topk(2)
            return (((self.stack[chosen] @ x[:, None, :, None])[..., 0] + self.shift[chosen]) * weights[..., None]).sum(
                1
            )

    class Sparse(Experts):
        def forward(self, x):
            weights, chosen = self.scores(x).topk(2)
            return sum(self.experts[nth](x) * weights[:, place, None] for place, nth in enumerate(chosen[0].tolist()))

    original, port, x = Sparse(), Stacked(count=0), torch.randn(1, 16)
    port.router = original.router
    port.stack, port.shift = (
        nn.Parameter(torch.stack([getattr(x, key) for x in original.experts])) for key in ("weight", "bias")
    )
    assert (where := lastbit.locate(port, original, x)).passed, where
    port.stack.data[idle := int(original.scores(x).argmin())] = 0
    assert f"lacks the original's experts.{idle}.weight" in lastbit.locate(port, original, x).first.reason


def test_rounded_rotary_frequencies_are_harmless_only_on_short_inputs():
    original, _ = llama()
    original.model.rotary_emb = type(original.model.rotary_emb)(transformers.LlamaConfig(head_dim=64))
    rotary, x = original.model.rotary_emb, torch.zeros(1, 1, 8)
    for length, faults in ((12, []), (400, [""])):
        model = nn.ModuleDict({"rotary": rotary, "linear": nn.Linear(64, 64)})
        model.__class__ = type(
            "Model", (nn.ModuleDict,), {"forward": lambda self, x, at: self["linear"](self["rotary"](x, at)[0])}
        )
        where = located((model, (x, torch.arange(length)[None])), lambda model: model.bfloat16())
        assert paths(where) == ["rotary"] * len(faults), where
    assert where.first.verdict == "lossy" and "inv_freq is the original's, rounded to bfloat16" in where.first.reason


def test_a_rounded_parameter_is_held_to_its_effect_too():
    class Waves(nn.Module):
        def __init__(self):
            super().__init__()
            self.frequencies = nn.Parameter(torch.rand(32))

        def forward(self, places):
            return (places[:, None] * self.frequencies.float()).sin().to(self.frequencies.dtype)

    assert located((Waves(), torch.arange(300)), lambda model: model.bfloat16()).first.verdict == "lossy"


@pytest.mark.parametrize("grad", [False, True])
def test_grouped_experts_have_a_formula(grad):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(
        vocab_size=64, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, initializer_range=0.1, **sizes
    )
    original = transformers.AutoModel.from_config(config, experts_implementation="grouped_mm").eval()
    built, place = (original, torch.randint(64, (2, 12))), "layers.0.mlp.experts"
    where = located(built, lambda model: model.set_experts_implementation("eager"), grad=grad, only=place)
    assert where.passed and "sampled" not in repr(where), where
    change = setting(place, _apply_gate=lambda x: F.silu(x[:, :16]) * x[:, 16:] * 1.001)
    assert paths(located(built, change, grad=grad, only=place)) == [place]

    def clamped(model):
        experts = model.get_submodule(place)
        experts._apply_gate = lambda x: experts.act_fn(x[:, :16]) * x[:, 16:].clamp(max=7)

    assert paths(where := located(built, clamped, grad=grad, only=place)) == [place] and "sampled" not in repr(where)


@pytest.mark.parametrize("config", [Int8WeightOnlyConfig, Int8DynamicActivationInt8WeightConfig])
def test_a_quantised_port_needs_its_scheme_and_hides_no_bug(config):
    original, inputs = transformer(width=32, depth=1)
    original.blocks[0].mlp[3].weight.data[:, 0] *= 12
    quantize_(port := copy.deepcopy(original), config())
    first = lastbit.locate(port, original, inputs, only="head").first
    assert first.verdict == "lossy" and "precision=" in first.reason
    where = lastbit.locate(port, original, inputs, precision="int8")
    assert where.passed and len(where.ranking) == 7, where
    costs = []
    for part in where.ranking:
        quantize_(alone := copy.deepcopy(original), config(), lambda _, path, part=part: path == part.path)
        costs.append(((alone(*inputs) - original(*inputs)).norm() / original(*inputs).norm()).item())
    assert [part.cost for part in where.ranking] == pytest.approx(sorted(costs, reverse=True), rel=0.25)
    port.head.weight.scale.mul_(1.05)
    port.blocks[0].norm2.eps = 1e-3
    assert paths(lastbit.locate(port, original, inputs, precision="int8")) == ["blocks.0.norm2", "head"]


def test_a_scheme_hides_no_bug_around_a_fused_projection():
    port, original, inputs = served(torch.float32, 1)
    attention, options = port.model.layers[0].self_attn, {"precision": "int4", "only": "self_attn"}
    attention.attn.scale *= 1.1
    assert paths(lastbit.locate(port, original, inputs, **options)) == ["model.layers.0.self_attn"]
    quantize_(port, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    assert paths(lastbit.locate(port, original, inputs, **options)) == ["model.layers.0.self_attn"]
    attention.attn.scale /= 1.1
    assert (where := lastbit.locate(port, original, inputs, **options)).passed and where.ranking[0].cost > 0.01, where
    attention.qkv_proj.weight.scale.mul_(1.2)
    assert "qkv_proj: " in lastbit.locate(port, original, inputs, **options).first.reason


def test_padding_that_is_large_does_not_hide_a_carried_residual():
    _, original, inputs = served(torch.float32, 2)
    original.model.embed_tokens.weight.data *= 20
    assert (where := lastbit.locate(ServedLlama(original, torch.float32), original, inputs)).passed, where


def test_only_and_skip_choose_modules():
    built, change = transformer(), setting("blocks.1.norm1", eps=1e-3)
    where = located(built, change, only="blocks.1", skip=["mlp", "attention"])
    assert [x.path for x in where.parts] == ["blocks.1.norm1", "blocks.1.norm2", "blocks.1"]
    assert kinds(where.first)[0] == "edit" and "model_zoo.py:" in where.first.source
    assert "Not judged, as asked: 26 of 29" in repr(where)
    assert located(built, change, only="blocks.0*").passed
    with pytest.raises(ValueError, match=r"only names 'layers\.7\*', but the port has no such module"):
        located(built, change, only="layers.7*")
    with pytest.raises(ValueError, match="int7"):
        located(built, change, precision="int7")
