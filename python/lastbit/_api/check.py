"""`check`, `assert_accurate` and `compare`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lastbit import _native
from lastbit._api.mistakes import refusing_mistakes, with_other_weights
from lastbit._call import limits
from lastbit._call.arguments import Arguments
from lastbit._call.faults import raising_faults
from lastbit._call.gradients import Grad
from lastbit._call.judging import judged
from lastbit._call.problem import native, prepare
from lastbit._call.selection import Outputs
from lastbit._results.outcome import Outcome
from lastbit._results.public import Metrics, Result, metrics_of, result_of
from lastbit._results.records import SESSION

TPU_PRODUCTS = (
    'by default a TPU rounds the factors of a float32 product to bfloat16: precision="bfloat16" accepts that, '
    'and jax.default_matmul_precision("highest") prevents it'
)


@refusing_mistakes
def check(
    candidate: Callable[..., Any],
    reference: Callable[..., Any] | str,
    inputs: Any,
    grad: Grad = False,
    strict: bool = False,
    precision: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    hold: str | Sequence[str] = (),
    check_dtype: bool = True,
    reruns: bool = True,
    outputs: Outputs = None,
    upstream: Any = None,
    time_limit: float | None = None,
    memory_limit: int | str | None = None,
) -> Result:
    """Judges `candidate(*inputs, **kwargs)` against the true result of `reference`.

    Your tensors and modules are left as they were. Your `no_grad` or `inference_mode` changes no verdict. Checks may
    run in several threads, where the kernels take turns.

    Args:
        candidate: The kernel. It gets copies of the inputs, with their strides. It is called again with other values
            and a wider dtype, and may refuse those by raising.
        reference: A PyTorch function or module. Or a built-in operator: "p_norm", "adaptive_avg_pool2d" or
            "group_norm".
        inputs: A tuple of arguments, or a dict of keyword arguments. Tensors may be PyTorch, Paddle, JAX, NumPy or
            DLPack, on any device. They may lie in lists, dicts, dataclasses and Hugging Face's caches. An argument that
            the reference changes is judged like an output.
        grad: True also judges the gradient of each float input and of each weight that requires one. Or give names:
            "batch.x" reaches into an argument, and "layers.0" means all the weights of a submodule.
        strict: Fail `rounded` too, and a kernel that changes an input which the reference leaves alone.
        precision: The format that every intermediate may be rounded to. "tf32" allows TF32 on any device, and
            `torch.float32` on none. Or the scheme that the kernel quantises by where the reference does not, such as
            "fp8", "mxfp4" or "int8".
        kwargs: Keyword arguments for both functions.
        hold: The names of inputs that keep their values in every run, such as a table that the kernel relies on.
        check_dtype: With False, a result may have another dtype than the reference's. It is judged in its own dtype,
            and if that is narrower, every step may be rounded to it.
        reruns: With False the kernel is called only once. A bug that these inputs hide then passes.
        outputs: The results to judge, as indices into what the reference returns or as names in `Result.outputs`.
            Gradients flow from these alone, and the kernel need not return the others. All by default.
        upstream: The gradient that flows into each returned result, or None for a result that gets none. It needs
            `grad`. By default the gradients are judged twice: under random values, and under all ones.
        time_limit: In seconds. At the limit the result is the failure that was found so far, or else `undecided`. One
            call of the kernel is never interrupted, so the check can end that much later.
        memory_limit: The same for lastbit's own memory on the host, in bytes or as text such as "8G". It does not count
            what the kernel and the reference allocate. The work is planned to fit it, or to fit 12 GiB by default. The
            inputs and outputs may take a third of it, or a sixth if the kernel rounds inside.

    Raises:
        ValueError: An argument cannot be used, as when `grad` finds nothing to differentiate.
        RuntimeError: The device had a fault, such as an illegal memory access. Start a new process.
        MemoryError: The system has no more memory to give.
    """
    __tracebackhide__ = True
    strict, arguments = strict or SESSION.strict, Arguments.of(inputs, kwargs)

    def announced(outcome: Outcome) -> Outcome:
        SESSION.announce(outcome, [tensor for _, tensor in arguments.tensors()], strict)
        return outcome

    try:
        options: dict[str, Any] = {"hold": hold, "check_dtype": check_dtype, "outputs": outputs, "upstream": upstream}
        with raising_faults(), limits.limited(time_limit, memory_limit):
            problem, runner = prepare(candidate, reference, arguments, grad, precision, state=True, **options)
            problem, runner, first = problem.first_run(runner if reruns else replace(runner, once=True))
            outcome = judged(problem, first, runner if reruns else None, check_dtype)
    except limits.OutOfTime:
        return result_of(announced(Outcome.from_json(_native.out_of_time(time_limit or 0))), strict)
    except Exception as error:
        announced(Outcome.of_error(error))
        raise
    outcome = with_other_weights(outcome, candidate, reference)
    is_traced = callable(reference) and outcome.record.get("basis") == "formula"
    if runner.framework != "torch" and is_traced and outcome.verdict == "wrong":
        outcome = outcome.with_note(
            f"the reference was taken for PyTorch code, where {runner.framework} may have other defaults"
        )
    if runner.main_device.startswith("tpu") and precision is None and outcome.verdict == "lossy":
        outcome = outcome.with_note(TPU_PRODUCTS)
    return result_of(announced(outcome.with_fields(device=runner.main_device)), strict)


@refusing_mistakes
def assert_accurate(
    candidate: Callable[..., Any],
    reference: Callable[..., Any] | str,
    inputs: Any,
    grad: Grad = False,
    strict: bool = False,
    precision: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    hold: str | Sequence[str] = (),
    check_dtype: bool = True,
    reruns: bool = True,
    outputs: Outputs = None,
    upstream: Any = None,
    time_limit: float | None = None,
    memory_limit: int | str | None = None,
) -> Result:
    """Takes the arguments of `check`, and raises AssertionError unless the candidate passes."""
    __tracebackhide__ = True
    options: dict[str, Any] = {"kwargs": kwargs, "hold": hold, "check_dtype": check_dtype, "reruns": reruns}
    options |= {"time_limit": time_limit, "memory_limit": memory_limit}
    result = check(candidate, reference, inputs, grad, strict, precision, outputs=outputs, upstream=upstream, **options)
    if not result.passed:
        raise AssertionError(result)
    return result


def compare(actual: Any, expected: Any, *, rule: str = "npu-verifier", truth: Any = None) -> Metrics:
    """How two tensors of one shape differ, and whether they pass an acceptance rule.

    Args:
        actual: The tensor under test, of any framework and dtype.
        expected: The golden tensor, which relative errors are measured against.
        rule: The name of a built-in rule, or the path of a TOML file with one.
        truth: A more exact result, for a rule that weighs one side's error against the other's.
    """
    return metrics_of(_native.compare(native(actual), native(expected), None if truth is None else native(truth), rule))
