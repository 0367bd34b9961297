"""A hunt on one case of a sweep."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lastbit import _adapters
from lastbit._call.arguments import Arguments, positional_names
from lastbit._call.gradients import Grad
from lastbit._call.modules import is_module
from lastbit._call.problem import Problem, Reference
from lastbit._call.runner import Runner
from lastbit._hunt import MAX_ELEMENTS, ways_to_run
from lastbit._hunt.attempts import with_verdict
from lastbit._hunt.drafts import KINDS
from lastbit._hunt.results import Plan, hunted
from lastbit._hunt.subject import Function, Subject
from lastbit._native import Tensor
from lastbit._results.outcome import Outcome
from lastbit._worker import files, workloads
from lastbit._worker.imports import imports

if TYPE_CHECKING:
    from lastbit._worker.case import PreparedCase


def last_call(function: Callable[[tuple[Any, ...]], Any]) -> Callable[[tuple[Any, ...]], Any]:
    """Keeps the model of the last few arguments, which need not be hashable."""
    models: dict[str, Any] = {}

    def cached(init: tuple[Any, ...]) -> Any:
        key = repr(init)
        models[key] = models.pop(key) if key in models else function(init)
        if len(models) > 3:
            del models[next(iter(models))]
        return models[key]

    return cached


def subject_of(case: PreparedCase, spec: dict[str, Any], announce: Callable[[str], None]) -> Subject:
    settings, path = case.settings, case.job["reference"]
    own_file = spec["path"] if spec["kind"] == "file" else path
    first, framework, device = case.function_of(spec)

    def building(init: tuple[Any, ...]) -> PreparedCase:
        twin = copy.copy(case)
        twin.init_inputs = init
        return twin

    @last_call
    def reference(init: tuple[Any, ...]) -> Any:
        if case.reference is None:
            return settings["op"] or case.api
        try:
            model = building(init).model()
        finally:
            imports().enter(own_file)
        # It may import a helper as it runs, and the candidate one of the same name.
        if is_module(model):
            model.register_forward_pre_hook(lambda *_: imports().enter(path))
            model.register_forward_hook(lambda *_: imports().enter(own_file), always_call=True)
        return model

    @last_call
    def candidate(init: tuple[Any, ...]) -> Any:
        twin = building(init)
        twin.reference = case.reference and replace(case.reference, function=reference(init))
        return twin.function_of(spec)[0]

    def pose(kernel: Function, model: Function | str, arguments: Arguments, grad: Grad) -> tuple[Problem, Runner]:
        twin = copy.copy(case)
        twin.arguments, twin.settings = arguments, {**settings, "grad": grad}
        twin.runs_on_cpu = isinstance(case.outcome, Problem) and case.outcome.runs_on_cpu
        if case.api:
            twin.line = copy.copy(case.line)
            twin.line.arguments = arguments
        if case.reference is not None and callable(model):
            twin.reference = replace(case.reference, function=model)
        del twin.outcome
        twin.problem()
        assert isinstance(twin.outcome, Problem)
        return twin.outcome, twin.runner_of(kernel, framework, device, spec)

    def ways(model: Function | str) -> list[Reference]:
        if case.api:
            return [] if case.line.gap else [Reference(case.line.in_torch("cpu"))]
        order = case.reference.order if case.reference else None
        return [replace(way, order=order) for way in ways_to_run(model, "torch", [device])]

    # In the candidate's framework, since only there a tensor has an offset.
    adapter, given = _adapters.named(framework), [x for _, x in case.arguments.tensors()]
    tensors = [adapter.from_native(x, "cpu") if isinstance(x, Tensor) else x for x in given]
    tensors = given if framework == "numpy" else tensors
    is_built = case.reference is not None and not case.workload and (spec["kind"] != "file" or is_module(first))
    make = files.member(path, "Model") if is_built else None
    imports().enter(own_file)
    return Subject(
        case.arguments.with_tensors(tensors),
        framework,
        ["cpu"] * len(tensors),
        candidate,
        reference if is_built else lambda _: reference(tuple(case.init_inputs)),
        pose,
        ways,
        settings["grad"],
        not settings.get("any_dtype"),
        held=case.line.held if case.api else frozenset(),
        # A plain function could not follow the reference's constructor.
        init=tuple(case.init_inputs) if is_built else (),
        init_names=positional_names(make.__init__)[1:] if inspect.isclass(make) else (),
        conversion=(f".to(torch.{settings['cast']})" if settings.get("cast") else "") if is_built else None,
        announce=announce,
        is_supervised=True,
        axis_names=workloads.axis_names(case.workload, case.arguments) if case.workload else (),
    )


def hunt(case: PreparedCase, spec: dict[str, Any], example: dict[str, Any], tries: int, announce: Any) -> str:
    """The outcomes on the worst call, as JSON."""
    subject, settings = subject_of(case, spec, announce), case.settings
    own = spec.get("function") or ("ModelNew" if spec["kind"] == "file" else "Model" if case.reference else "candidate")
    names = (
        own,
        repr(settings["op"]) if settings["op"] else "Model" if subject.conversion is not None else "reference",
    )
    options = {"strict": settings["strict"], "precision": settings["precision"], "check_dtype": subject.check_dtype}
    plan = Plan(tries, case.seed, settings.get("vary") or KINDS, MAX_ELEMENTS, names, options)
    return json.dumps(hunted(subject, with_verdict(subject.example, Outcome(example)), plan)[0].record)
