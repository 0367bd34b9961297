"""`check_dtype=False`."""

import copy

import pytest
import torch
from call_support import verdict

import lastbit


def test_the_message_names_the_option():
    result = lastbit.check(lambda x: x.argmax(1).int(), lambda x: x.argmax(1), (torch.randn(9, 9),))
    assert (result.verdict, "check_dtype=False" in str(result)) == ("wrong", True)
    assert "check_dtype" not in str(lastbit.check(lambda x: x[1:], lambda x: x, (torch.randn(9),)))


def test_ids_of_another_dtype_must_have_the_same_values():
    def judged(kernel):
        return verdict(kernel, lambda x: x.argmax(1), (torch.randn(40, 300),), check_dtype=False)

    assert judged(lambda x: x.argmax(1).int()) == "sound"
    assert judged(lambda x: x.argmax(1).to(torch.int8)) == "wrong"
    assert judged(lambda x: x.argmax(1) + 0.25) == "wrong"


def test_a_wider_result_is_judged_in_its_own_dtype():
    x = (100 * torch.rand(4, 4000)).half()
    assert verdict(lambda x: x.float().sum(1), lambda x: x.sum(1), (x,), check_dtype=False) == "sound"
    assert verdict(lambda x: x.float().sum(1) * 1.02, lambda x: x.sum(1), (x,), check_dtype=False) == "wrong"


@pytest.mark.parametrize(
    ("reference", "basis"),
    [(lambda x: (x * x).softmax(1), "formula"), (lambda x: x * (x.sum().item() * 0 + 3), "sampled")],
)
def test_a_bfloat16_port_of_a_float32_function(reference, basis):
    x = torch.randn(16, 64)
    result = lastbit.check(lambda x: reference(x.bfloat16()), reference, (x,), check_dtype=False)
    assert (result.passed, result.basis) == (True, basis)
    assert verdict(lambda x: reference(x.bfloat16()) * 1.2, reference, (x,), check_dtype=False) == "wrong"


def test_a_bfloat16_port_of_a_module_gets_the_originals_weights():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.to(self.weight.dtype)).tanh()

    original = Layer(32, 16)
    result = lastbit.check(copy.deepcopy(original).bfloat16(), original, (torch.randn(8, 32),), True, check_dtype=False)
    assert (result.passed, "grad_weight" in result.outputs) == (True, True)
