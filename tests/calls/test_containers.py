"""Tensors in dataclasses, and in Hugging Face's objects."""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from call_support import verdict, with_backward

import lastbit


@dataclass(frozen=True, slots=True)
class Batch:
    x: Any
    scale: float = 2.0
    label: str = "train"


def test_a_dataclass_may_be_passed_and_returned():
    def step(sine):
        return lambda batch: Batch(sine(batch.x) * batch.scale, None)

    batch = Batch(torch.randn(50))
    result = lastbit.check(step(torch.sin), step(torch.sin), (batch,), grad=True)
    assert (result.basis, list(result.outputs)) == ("formula", ["output_x", "grad_batch_x", "grad_batch_x_ones"])
    assert verdict(step(with_backward(torch.sin, lambda g, x: g)), step(torch.sin), (batch,), grad=True) == "wrong"


def test_a_record_without_tensors_is_passed_as_it_is():
    settings = Batch(None)
    assert lastbit.check(lambda x, s: x * (s is settings), lambda x, s: x * 1, (torch.randn(5), settings))


@pytest.fixture(scope="module")
def transformers():
    with pytest.MonkeyPatch.context() as patch:
        # It would take the folder of the kernels' tests for Hugging Face's package of that name.
        patch.setitem(sys.modules, "kernels", None)
        yield pytest.importorskip("transformers", minversion="5")


@pytest.fixture
def model(transformers):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, **sizes)).eval()


def test_a_models_output_and_its_cache_are_judged(model):
    inputs = {"input_ids": torch.randint(40, (2, 6)), "attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2])}
    result = lastbit.check(copy.deepcopy(model), model, inputs)
    assert (result.passed, result.basis) == (True, "formula"), result
    assert [name.rpartition("_")[2] for name in result.outputs] == ["logits", "keys", "values"]


def test_a_cache_that_is_passed_is_an_input_and_stays_the_callers(model):
    with torch.no_grad():
        cache = model(torch.randint(40, (2, 6))).past_key_values

    def decode(ids, cache):
        return model(ids, past_key_values=cache).logits

    def without_storing(ids, cache):
        return decode(ids, copy.deepcopy(cache))

    inputs = (torch.randint(40, (2, 1)), cache)
    result = lastbit.check(decode, decode, inputs)
    assert (result.passed, result.basis, cache.get_seq_length()) == (True, "formula", 6), result
    assert list(result.outputs) == ["output", "cache_layers_0_keys", "cache_layers_0_values"]
    assert verdict(without_storing, decode, inputs) == "wrong"


def test_an_empty_cache_is_empty_in_every_run(model, transformers):
    cache = transformers.DynamicCache()
    assert lastbit.check(model, model, {"input_ids": torch.randint(40, (1, 5)), "past_key_values": cache})
    assert cache.get_seq_length() == 0


def test_an_output_object_may_be_an_argument(model):
    def loss(output):
        return output.logits.logsumexp(-1)

    result = lastbit.check(loss, loss, (model(torch.randint(40, (1, 5)), use_cache=False),), grad=True)
    assert (result.passed, "grad_output_logits" in result.outputs) == (True, True)
