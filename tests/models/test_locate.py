import copy
import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from model_zoo import (
    Attention,
    Experts,
    convolutional,
    fused_attention,
    kinds,
    llama,
    located,
    paths,
    running,
    setting,
    trained,
    transformer,
)
from torch import nn

import lastbit

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def fuse_attention(model):
    for block in model.blocks:
        block.attention.forward = fused_attention(block.attention)


def fuse_mlp(mlp):
    return lambda x: F.linear(F.gelu(F.linear(x, mlp[0].weight, mlp[0].bias)), mlp[3].weight, mlp[3].bias)


def fold_scale(model):
    attention = model.blocks[0].attention
    for weight in attention.q.parameters():
        weight.data *= attention.scale
    attention.scale = 1.0


def fold_batch_norm(model):
    model[1].conv1, model[1].bn1 = nn.utils.fuse_conv_bn_eval(model[1].conv1, model[1].bn1), nn.Identity()


def another_mask(model):
    model.mask = lambda x: torch.full((9, 9), -torch.inf, dtype=x.dtype).triu(1)


def rescale_values(model):
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.data *= 2
    attention.o_proj.weight.data /= 2


RIGHT = {
    "weights that cancel, and fill the cache otherwise": (llama, rescale_values),
    "fused attention": (transformer, fuse_attention),
    "fused children": (transformer, running("blocks.1.mlp", fuse_mlp)),
    "a scale folded into weights": (transformer, fold_scale),
    "another number in the mask": (transformer, another_mask),
    "a list without its dropout": (transformer, lambda model: model.blocks[0].mlp.pop(2)),
    "not in place": (convolutional, setting("1.relu", inplace=False)),
    "a folded batch norm": (convolutional, fold_batch_norm),
    "sdpa, which gets no mask": (llama, lambda model: model.set_attn_implementation("sdpa")),
}


@each_dtype
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_port_passes(name, dtype):
    build, change = RIGHT[name]
    where = located(build(dtype), change)
    assert (where.passed, where.first, where.faults) == (True, None, ()), where
    assert "sampled" not in repr(where)


def without_residual(block):
    return lambda x, mask: block.mlp(block.norm2(x + block.attention(block.norm1(x), mask)))


def swap_weights(model):
    attention = model.blocks[1].attention
    attention.k.weight, attention.v.weight = attention.v.weight, attention.k.weight


def transpose_weight(model):
    weight = model.blocks[0].attention.o.weight
    weight.data = weight.data.T.contiguous()


def unreached_row(model):
    model.embed.weight.data[49] = 0


def hook(model):
    model.blocks[0].norm2.register_forward_hook(lambda module, args, y: y * 1.02)


def clamping_hook(model):
    model.blocks[0].mlp[1].register_forward_hook(lambda module, args, y: y.clamp(max=20))


def one_layer_not_causal(model):
    model.set_attn_implementation("sdpa")
    model.model.layers[1].self_attn.is_causal = False


A = "blocks.1.attention"
WRONG = {
    "epsilon": (transformer, setting("blocks.1.norm1", eps=1e-6), ["blocks.1.norm1"], "edit"),
    "scale": (transformer, setting(A, scale=0.37), [A], "edit"),
    "tanh GELU": (transformer, setting("blocks.0.mlp.1", approximate="tanh"), ["blocks.0.mlp.1"], "edit"),
    "lost residual": (transformer, running("blocks.0", without_residual), ["blocks.0"], None),
    "lost mask": (transformer, setting("", mask=lambda x: None), [""], "argument"),
    "ignored mask": (transformer, running(A, lambda module: fused_attention(module, False)), [A], None),
    "swapped weights": (transformer, swap_weights, [f"{A}.k", f"{A}.v"], "weights"),
    "transposed weight": (transformer, transpose_weight, ["blocks.0.attention.o"], "weights"),
    "a row that no token reaches": (transformer, unreached_row, ["embed"], "weights"),
    "a clamp that no input reaches": (transformer, clamping_hook, ["blocks.0.mlp.1"], None),
    "a hook": (transformer, hook, ["blocks.0.norm2"], None),
    "dropout left on": (transformer, lambda model: model.blocks[1].mlp.train(), ["blocks.1.mlp.2"], "training"),
    "padding": (convolutional, setting("3.conv2", padding_mode="reflect"), ["3.conv2"], None),
    "batch statistics": (convolutional, setting("1.bn2", training=True), ["1.bn2"], "training"),
    "not causal": (llama, one_layer_not_causal, ["model.layers.1.self_attn"], None),
}


@each_dtype
@pytest.mark.parametrize("name", WRONG)
def test_a_bug_is_placed_and_nothing_else_is_blamed(name, dtype):
    build, change, places, kind = WRONG[name]
    where = located(build(dtype), change)
    assert (where.passed, paths(where), where.unjudged, where.first.verdict) == (False, places, (), "wrong"), where
    assert kind is None or kind in kinds(where.first), where


def test_faults_come_in_the_order_of_execution_and_gradients_in_reverse():
    def detached_mean(norm):
        def forward(x):
            scale = (x.var(-1, keepdim=True, correction=0) + norm.eps).rsqrt()
            return (x - x.mean(-1, keepdim=True).detach()) * scale * norm.weight + norm.bias

        return forward

    def change(model):
        for path in ("blocks.0.norm1", "blocks.1.norm1"):
            running(path, detached_mean)(model)
        model.blocks[1].norm2.eps, model.blocks[0].attention.scale = 1e-3, 1.0

    built = transformer()
    forward = [("blocks.0.attention", "forward"), ("blocks.1.norm2", "forward")]
    backward = [("blocks.1.norm1", "backward"), ("blocks.0.norm1", "backward")]
    assert [(x.path, x.phase) for x in located(built, change).faults] == forward
    assert [(x.path, x.phase) for x in located(built, change, grad=True).faults] == forward + backward


def test_a_detached_residual_is_a_fault_of_the_backward_pass():
    def detached(block):
        def forward(x, mask):
            x = x.detach() + block.attention(block.norm1(x), mask)
            return x + block.mlp(block.norm2(x))

        return forward

    where = located(transformer(depth=1), running("blocks.0", detached), grad=True)
    assert [(x.path, x.phase) for x in where.faults] == [("blocks.0", "backward")]


def test_gradients_pass_through_code_that_works_in_place():
    original, inputs = convolutional()
    where = located((original.train(), inputs), setting("1.relu", inplace=False), grad=True)
    assert where.passed, where


def renamed(model):
    """The same model under other names, with one more level."""

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.stack, self.out = model.embed, model.blocks, nn.Sequential(model.head)

        def forward(self, ids):
            x = self.table(ids)
            for block in self.stack:
                x = block(x, model.mask(x))
            return self.out(x)

    return Wrapper().eval()


def test_modules_pair_by_weights_and_order_where_names_differ():
    original, inputs = transformer()
    port = renamed(copy.deepcopy(original))
    where = lastbit.locate(port, original, inputs)
    assert (where.passed, where.unpaired) == (True, (("out",), ())), where
    port.stack[1].mlp[1].approximate = "tanh"
    port.stack[0].attention.v.weight.data *= 1.1
    faults = lastbit.locate(port, original, inputs).faults
    assert [(x.path, x.original) for x in faults] == [
        ("stack.0.attention.v", "blocks.0.attention.v"),
        ("stack.1.mlp.1", "blocks.1.mlp.1"),
    ]


def test_a_bug_in_joined_weights_is_placed_under_one_more_wrapper():
    class Joined(nn.Module):
        def __init__(self, attention, order):
            super().__init__()
            self.qkv, self.o, parts = nn.Linear(16, 48), attention.o, [getattr(attention, name) for name in order]
            self.qkv.load_state_dict({key: torch.cat([getattr(x, key) for x in parts]) for key in ("weight", "bias")})

        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
            return self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    original = nn.Sequential(*(nn.Sequential(nn.LayerNorm(16), Attention(16)) for _ in range(2)))
    blocks = zip(copy.deepcopy(original), ("qkv", "kqv"), strict=True)
    port = nn.Sequential(nn.Sequential(*(nn.Sequential(x[0], Joined(x[1], order)) for x, order in blocks)))
    where = lastbit.locate(port, original, torch.randn(2, 9, 16))
    assert paths(where) == ["0.1.1"] and "0.1.1 (Joined, paired with 1.1) is wrong" in repr(where), where


def test_a_lost_tie_is_a_fault_with_gradients():
    original, inputs = transformer(depth=1)
    original.head.weight = original.embed.weight
    untie = setting("head", weight=nn.Parameter(original.embed.weight.detach().clone()))
    assert [paths(located((original, inputs), untie, grad=grad)) for grad in (False, True)] == [[], ["head"]]


def test_a_mapping_decides_before_names_do():
    class Two(nn.Module):
        def __init__(self, first, second):
            super().__init__()
            self.order = first, second
            self.add_module(first, nn.Tanh())
            self.add_module(second, nn.Softsign())

        def forward(self, x):
            return getattr(self, self.order[0])(x) * getattr(self, self.order[1])(x)

    arguments = (Two("b", "a"), Two("a", "b"), torch.randn(8, 8))
    where = lastbit.locate(*arguments, mapping={"a": "b", "b": "a"})
    assert {(x.path, x.original, x.verdict) for x in where.parts if x.path} == {
        ("a", "b", "sound"),
        ("b", "a", "sound"),
    }
    with pytest.raises(ValueError, match="mapping names 'c', but the port has no such module"):
        lastbit.locate(*arguments, mapping={"c": "a"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_a_port_in_another_dtype(dtype):
    built = transformer()
    where = located(built, lambda model: model.to(dtype))
    assert where.passed, where
    assert ("weights are the original's, rounded" in repr(where)) == (dtype != torch.float64)
    assert paths(located(built, lambda model: setting(A, scale=0.37)(model.to(dtype)))) == [A]


def test_one_rounded_weight_is_lossy():
    def change(model):
        model.head.weight.data = model.head.weight.data.bfloat16().float()

    first = located(transformer(depth=1), change).first
    assert (first.path, first.verdict, first.reason) == (
        "head",
        "lossy",
        "head.weight is the original's, rounded to bfloat16",
    )


def test_a_repeated_layer_is_run_again_only_if_its_calls_differ():
    def change(model):
        norm = model.blocks[2].norm1
        norm.forward = lambda x: F.layer_norm(x, (16,), norm.weight, norm.bias, 1e-6)

    where = located(transformer(torch.bfloat16, depth=3), change)
    rerun = [x.path for x in where.parts if x.kind == "LayerNorm" and "repeat" in x._outcome.record["steps"]]
    assert (paths(where), rerun) == (["blocks.2.norm1"], ["blocks.0.norm1", "blocks.2.norm1"])


def test_a_cpu_has_no_excuse_of_tf32():
    def rounded(layer):
        return lambda x: F.linear(x.half().float(), layer.weight.half().float(), layer.bias)

    where = located(transformer(depth=1), running("head", rounded))
    assert [(x.path, x.verdict) for x in where.faults] == [("head", "lossy")], where


def test_an_overflow_is_placed_and_later_modules_are_still_judged():
    original, inputs = transformer()
    for layer in (original.blocks[0].mlp[0], original.blocks[0].mlp[3]):
        layer.weight.data *= 600
    where = located((original, inputs), lambda model: setting("blocks.1.mlp.1", approximate="tanh")(model.half()))
    assert (where.first.path, kinds(where.first)[0]) == ("blocks.0.mlp.3", "overflow"), where
    assert "blocks.1.mlp.1" in paths(where)


def test_autocast_around_the_call_or_inside_the_port():
    def inside(model):
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)

    built = transformer(depth=1)
    assert (where := located(built, inside)).passed, where
    with torch.autocast("cpu", torch.bfloat16):
        assert (where := located(built, fuse_attention)).passed, where
        assert paths(located(built, setting("blocks.0.attention", scale=0.4))) == ["blocks.0.attention"]


def test_a_fault_that_only_the_compiler_makes():
    def compiler(graph, _):
        for node in graph.graph.nodes:
            if node.target is F.gelu or node.target is torch._C._nn.gelu:
                node.kwargs = {"approximate": "tanh"}
        graph.recompile()
        return graph

    original, inputs = transformer(depth=1)
    port = copy.deepcopy(original)
    assert (where := lastbit.locate(torch.compile(port, backend="aot_eager"), original, inputs)).passed, where
    assert paths(lastbit.locate(torch.compile(port, backend=compiler), original, inputs)) == ["blocks.0.mlp.1"]
    port.blocks[0].compile(backend="aot_eager")
    port.blocks[0].norm1.eps = 1e-3
    assert paths(lastbit.locate(port, original, inputs)) == ["blocks.0.norm1"]


def test_a_choice_that_flips_by_rounding_is_no_fault_and_a_wrong_one_is():
    original, x = trained(Experts(), torch.bfloat16), torch.randn(200, 16).bfloat16()
    port = copy.deepcopy(original)
    port.scores = lambda x: (x.float() @ port.router.float()).sigmoid()
    assert not torch.equal(port.scores(x).topk(2).indices, original.scores(x).topk(2).indices)
    assert (where := lastbit.locate(port, original, x)).passed, where
    port.scores = lambda x: (x @ port.router).sigmoid().roll(1, 1)
    assert paths(lastbit.locate(port, original, x)) == [""]


def test_a_rounded_router_bias_is_lossy_among_grouped_experts():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "kv_lora_rank": 16, "q_lora_rank": 16, "vocab_size": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1, "first_k_dense_replace": 0}
    config = transformers.DeepseekV3Config(n_routed_experts=8, n_group=2, topk_group=1, num_experts_per_tok=2, **sizes)
    original = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    gate, bias = "layers.0.mlp.gate", 6.8 + 0.26 * torch.rand(8)
    setting(gate, e_score_correction_bias=bias)(original)
    where = located((original, torch.randint(64, (2, 12))), setting(gate, e_score_correction_bias=bias.bfloat16()))
    assert ([(x.path, x.verdict) for x in where.faults], where.unjudged) == ([(gate, "lossy")], ()), where


def test_padded_tokens_are_free_to_differ_and_hide_no_bug():
    original, (tokens,) = llama()
    built = original, {"input_ids": tokens, "attention_mask": (torch.arange(9) >= torch.tensor([[0], [4]])).long()}

    def change(model):
        model.set_attn_implementation("sdpa")
        model.model.layers[1].self_attn.scaling *= 1.01

    assert paths(located(built, change)) == ["model.layers.1.self_attn"]


def test_a_result_of_another_shape_is_placed():
    first = located(convolutional(), setting("2", padding=1)).first
    assert (first.path, first.reason) == ("2", "it returns [2, 4, 5, 5], and the original [2, 4, 4, 4]")


def test_a_module_without_a_formula_is_named():
    class Outside(nn.Module):
        def forward(self, x):
            return torch.from_numpy(x.detach().numpy() ** 3)

    where = located((nn.Sequential(nn.Tanh(), Outside()), torch.randn(64)), setting("1", forward=lambda x: x * x * x))
    assert where.passed and where.notes[-1].endswith("on a sampled basis: 1."), where


def test_a_module_that_raises_is_named_and_the_rest_are_judged():
    def change(model):
        model.blocks[0].norm1.forward = lambda x: x.view(7)
        model.blocks[1].norm1.eps = 1e-2

    where = located(transformer(), change)
    assert [(x.path, x.verdict) for x in where.faults] == [("blocks.0.norm1", "error"), ("blocks.1.norm1", "wrong")]
    assert not where.unjudged
    assert "blocks.0.norm1 (LayerNorm) raises RuntimeError: shape '[7]' is invalid" in repr(where)


def test_dropout_in_both_models_is_no_pass():
    original, inputs = transformer(depth=1)
    where = located((original.train(), inputs), lambda model: None)
    assert (where.passed, where.faults, where.first.path) == (False, (), "blocks.0.mlp.2")
    assert repr(where).startswith("INCOMPLETE") and "next: call eval()" in repr(where.first)


def test_models_that_have_nothing_in_common():
    where = lastbit.locate(nn.Sequential(nn.Linear(8, 3)), nn.Sequential(nn.Tanh(), nn.Linear(8, 5)), torch.randn(4, 8))
    assert (where.first.path, where.first.reason) == ("", "it returns [4, 3], and the original [4, 5]")
    assert where.unpaired == (("0",), ("0", "1"))
    with pytest.raises(TypeError, match=r"the original must be a torch.nn.Module, not function"):
        lastbit.locate(nn.Tanh(), lambda x: x, torch.randn(3))


def test_the_callers_models_inputs_and_generator_are_left_alone():
    original, inputs = convolutional()
    port = copy.deepcopy(original.train())

    def state():
        attributes = [sorted(vars(module)) for model in (port, original) for module in model.modules()]
        values = (*port.state_dict().values(), *original.state_dict().values(), *inputs, torch.get_rng_state())
        return attributes, [x.tolist() for x in values], [x.grad for x in port.parameters()]

    before = state()
    assert lastbit.locate(port, original, inputs)
    assert state() == before


def test_a_pass_says_where_the_difference_comes_from():
    where = located(transformer(torch.bfloat16, depth=1), running("blocks.0.mlp", fuse_mlp))
    assert "every module gives the original's values" in repr(where)
    where = located(transformer(torch.bfloat16, depth=1), fuse_attention, explain=1)
    assert [x.path for x in where.parts if x.own] == ["blocks.0.attention"]
    assert [x.inherited > 0 for x in where.parts if x.path in ("blocks.0.norm1", "blocks.0.norm2")] == [False, True]
    assert "From the original's plan to the port's" in repr(where), where


@pytest.mark.parametrize("grad", [False, True])
def test_a_saved_fault_replays_without_the_models(tmp_path, grad):
    def change(model):
        if grad:
            model.blocks[0].mlp[1].forward = lambda x: x + (F.gelu(x) - x).detach()
        else:
            model.blocks[0].norm2.eps = 1.1e-5

    located(transformer(torch.bfloat16, depth=1), change, grad=grad).save(tmp_path)
    records = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    (command,) = [record["reproduce"] for record in records if "reproduce" in record]
    run = subprocess.run([sys.executable, "-m", "lastbit", *command], capture_output=True, text=True, cwd=tmp_path)
    assert (run.returncode, "port is wrong" in run.stdout) == (1, True), run.stdout + run.stderr


def test_the_pytest_plugin_counts_a_model_once(pytester):
    pytester.makepyfile("""
        import torch, lastbit
        def test_port():
            models = (torch.nn.Sequential(torch.nn.GELU(form)) for form in ("tanh", "none"))
            assert lastbit.locate(*models, torch.randn(64))
    """)
    pytester.runpytest_inprocess().stdout.fnmatch_lines(["*The first fault is 0.*", "1 wrong*"])
