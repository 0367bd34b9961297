"""One case, as the sweep's core asks for it: its problem, and a runner for each implementation."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from lastbit import _adapters, _native
from lastbit._call.arguments import Arguments
from lastbit._call.faults import raising_faults
from lastbit._call.modules import is_module
from lastbit._call.problem import Options, Problem, Reference, native, of_builtin, of_reference
from lastbit._call.runner import Runner
from lastbit._call.signature import Signature
from lastbit._native import Refusal, Tensor
from lastbit._worker import builtins, files, groups, tasks, workloads

Function = Callable[..., Any]


def decoded(value: dict[str, Any], tensors: Iterator[Tensor]) -> Any:
    kind = value["kind"]
    content: Any = value.get("value")
    if kind in ("list", "tuple", "slice"):
        items = [decoded(item, tensors) for item in content]
        return slice(*items) if kind == "slice" else tuple(items) if kind == "tuple" else items
    makers: dict[str, Callable[[], Any]] = {
        "tensor": lambda: next(tensors),
        "ellipsis": lambda: ...,
        "float": lambda: float(content),
        "complex": lambda: complex(*map(float, content)),
    }
    return makers[kind]() if kind in makers else content


def parameters_of(function: Function) -> dict[str, inspect.Parameter]:
    with contextlib.suppress(TypeError, ValueError):
        return dict(inspect.signature(getattr(function, "forward", function)).parameters)
    return {}


def positions(function: Function, given: Sequence[str], usual: dict[str, Any]) -> dict[str, Any] | None:
    """None if the function takes the case's names. Else the order to pass them in, with defaults for gaps."""
    parameters = parameters_of(function)
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    if all(name in parameters for name in given) or (takes_any and len(parameters) == 1):
        return None
    if not all(name in usual for name in given):
        return dict.fromkeys(given)
    return dict(list(usual.items())[: max(list(usual).index(name) for name in given) + 1])


class PreparedCase:
    def __init__(self, job: str, call: str, tensors: list[Tensor]) -> None:
        self.job, described, drawn = json.loads(job), json.loads(call), iter(tensors)
        self.settings, self.seed, self.api = self.job["settings"], self.job["seed"], described["api"]
        values = [(argument["name"], decoded(argument["value"], drawn)) for argument in described["arguments"]]
        self.arguments = Arguments(
            tuple(v for name, v in values if name is None), {n: v for n, v in values if n is not None}
        )
        self.skipped: tuple[str, ...] = ()
        self.init_inputs: Sequence[Any] = ()
        # Whether the reference has dropout.
        self.drops = False
        # The order and defaults of the reference's parameters.
        self.usual: dict[str, Any] = {}
        self.reference: Reference | None = None
        self.layer_seed: Any = None
        # The drawn integers that the task may replace, if the reference refuses them.
        self.open_integers: list[str] = []
        self.sample: Any = None
        body = self.job["case"]["body"]
        self.workload: dict[str, Any] | None = body.get("Workload") if isinstance(body, dict) else None
        # Set for a hunt's calls, if the reference ran on the CPU for the case itself.
        self.runs_on_cpu = False
        if self.settings["op"]:
            self.usual = {name: builtins.DEFAULTS.get(name) for name in _native.builtin_parameters(self.settings["op"])}
            self.arguments = Arguments(
                (), {builtins.ALIASES.get(name, name): v for name, v in self.arguments.kwargs.items()}
            )
        elif "Sample" in self.job["case"]["body"]:
            opinfo = importlib.import_module("lastbit._worker.opinfo")
            self.sample = opinfo.Sample(
                **self.job["case"]["body"]["Sample"], seed=self.seed, grad=self.settings["grad"]
            )
            self.arguments, self.settings["grad"] = self.sample.arguments, self.sample.has_gradient
            self.reference = Reference(self.sample.function("cpu"))
        elif self.api:
            self.line = importlib.import_module("lastbit._paddle").Line(self.api, self.arguments, self.seed)
            self.arguments = self.line.arguments
        else:
            self.open_reference(self.job["reference"])
            if "Call" in body and not self.job["saved_inputs"]:
                self.open_integers = groups.open_integers(described, self.arguments)

    def load_reference(self, path: str) -> Any:
        """A fault of this file names it, so that saved inputs do not get the blame."""
        if "Saved" not in self.job["case"]["body"] and not self.job["saved_inputs"]:
            return files.load(path)
        try:
            task = files.load(path)
        except Exception as error:
            raise Refusal(f"{path}: {type(error).__name__}: {error}") from error
        if not self.workload and not hasattr(task, "Model"):
            raise Refusal(f"{path} defines no Model: add a torch.nn.Module of that name, which computes the result")
        return task

    def open_reference(self, path: str) -> None:
        task = self.load_reference(path)
        if self.workload:
            self.arguments = workloads.arguments_of(self.workload, self.arguments, path, self.seed)
        self.init_inputs = files.seeded(self.seed, getattr(task, "get_init_inputs", tuple))
        model = self.model()
        if self.job["case"]["body"] == "Task" and tasks.dropouts_in(model):
            self.init_inputs = tasks.without_rates(files.member(path, "Model"), self.init_inputs, model)
            self.drops, self.skipped = True, (tasks.WITHOUT_DROPOUT,)
            model = self.model()
        if self.settings.get("weights"):
            importlib.import_module("lastbit._worker.weights").load(model, *self.settings["weights"])
        if self.job["case"]["body"] == "Task":
            self.arguments = Arguments.of(self.task_inputs(self.job["case"]["path"]), None)
            self.redraw()
        if cast := self.settings.get("cast"):
            tensors = [x for _, x in self.arguments.tensors()]
            self.arguments = self.arguments.with_tensors([tasks.converted(x, cast) for x in tensors])
        self.usual = {name: None if p.default is p.empty else p.default for name, p in parameters_of(model).items()}
        order = positions(model, list(self.arguments.kwargs), self.usual)
        # A tensor file need not keep the order that its tensors were given in.
        if "Saved" in self.job["case"]["body"] and order and (len(order) > 1 or self.arguments.args):
            raise Refusal(f"the inputs are named {', '.join(order)}, but Model takes {', '.join(self.usual)}")
        is_variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters_of(model).values())
        if order and 0 < len(self.usual) < len(order) and not is_variadic:
            raise Refusal(f"the case gives {', '.join(order)}, but Model takes only {', '.join(self.usual)}")
        self.layer_seed = importlib.import_module("lastbit._worker.layers").LayerSeed(self.seed)
        self.reference = Reference(model, order=order, intercepting=self.layer_seed.around_reference)

    def built(self, make: Any) -> Any:
        return tasks.built(make, self.init_inputs, self.seed, self.drops, self.settings.get("cast"))

    def model(self) -> Any:
        path = self.job["reference"]
        return files.member(path, "run") if self.workload else self.built(files.member(path, "Model"))

    def task_inputs(self, path: str) -> Any:
        if hasattr(files.load(path), "get_inputs") or not hasattr(files.load(path), "get_input_groups"):
            return files.seeded(self.seed, files.member(path, "get_inputs"))
        groups, number = files.seeded(self.seed, files.member(path, "get_input_groups")), self.job["case"]["number"]
        if len(groups) > 1:
            self.skipped += (f"{len(groups) - 1} more input groups: sweep the task's case file for those",)
        return groups[number - 1]

    def redraw(self) -> None:
        """Fills a task's first float tensor from the draw that was asked for."""
        tensors = [tensor for _, tensor in self.arguments.tensors()]
        first = next((x for x in tensors if native(x).is_float), None) if self.job["draw"] else None
        if first is not None:
            drawn = _native.draw(self.job["draw"], self.seed, "task", native(first).dtype, first.shape)
            self.arguments = self.arguments.with_tensors([drawn if x is first else x for x in tensors])

    def inputs(self) -> list[Tensor]:
        return Signature.of(self.arguments).placement.inputs

    def posed(self, reference: Reference, options: Options) -> Problem:
        """On the CPU, or else on the device that the reference or an implementation is for."""
        try:
            return of_reference(reference, self.arguments, options)
        except Exception:
            if self.sample or self.runs_on_cpu:
                raise
            named = [named["spec"].get("device") for named in self.job["implementations"]]
            wanted = [files.device_of(self.job["reference"], "torch"), *filter(None, named)]
            device = next((device for device in wanted if device != "cpu"), None)
            if device is None:
                raise
        importlib.import_module("lastbit._adapters.torch_adapter").load_backend(device)
        model = copy.deepcopy(reference.function).to(device)  # type: ignore[attr-defined]
        return of_reference(replace(reference, function=model, devices=[device]), self.arguments, options)

    def posed_with_valid_integers(self, reference: Reference, options: Options) -> Problem:
        # A hunt's copies of the case keep the values that the hunt gives them.
        names, self.open_integers = self.open_integers, []
        try:
            return self.posed(reference, options)
        except Exception:
            order = list(reference.order or self.usual)
            made = names and groups.from_task(self.job["reference"], self.arguments, names, order, self.seed)
            if not made:
                raise
        self.arguments = Arguments((), {**self.arguments.kwargs, **made})
        self.skipped += (
            f"the drawn {' and '.join(made)}: the reference refuses them, so get_input_groups() made others",
        )
        return self.posed(reference, replace(options, skipped=self.skipped))

    @functools.cached_property
    def outcome(self) -> Problem | Refusal:
        options = Options(
            self.settings["grad"],
            self.settings["precision"],
            self.seed,
            asks_for_all=True,
            skipped=self.skipped,
            state=True,
        )
        if self.settings["op"]:
            return of_builtin(self.settings["op"], self.arguments, options)
        try:
            if self.reference is not None:
                return self.posed_with_valid_integers(self.reference, options)
            specs = (named["spec"] for named in self.job["implementations"])
            device = next((spec["device"] for spec in specs if spec["kind"] == "paddle"), "cpu")
            problem: Problem = self.line.problem(
                self.settings["grad"], self.settings["precision"], device, self.job["memory_limit"]
            )
            return problem
        except Exception as error:
            return Refusal(f"{type(error).__name__}: {str(error).strip()[:300]}")

    def problem(self) -> _native.Problem:
        if isinstance(self.outcome, Refusal):
            raise self.outcome
        return self.outcome.native

    def alternatives(self) -> list[_native.Problem]:
        return [] if isinstance(self.outcome, Refusal) else [other.native for other in self.outcome.alternatives()]

    def missing_reference(self) -> str | None:
        return self.line.gap if self.api and not self.settings["op"] else None

    def own_kernel(self, framework: str, device: str) -> Function:
        if self.settings["op"]:
            return builtins.kernel(framework, self.settings["op"])
        if self.api:
            function: Function = self.line.function(framework, device)
            return function
        if framework != "torch" or self.reference is None:
            raise ValueError(f"{framework} cannot run a PyTorch reference")
        return self.sample.function(device) if self.sample else copy.deepcopy(self.reference.function)

    def function_of(self, spec: dict[str, Any]) -> tuple[Function, str, str]:
        """With its framework and device."""
        if spec["kind"] != "file":
            return self.own_kernel(spec["kind"], spec["device"]), spec["kind"], spec["device"]
        function = files.member(spec["path"], spec["function"] or ("run" if self.workload else "ModelNew"))
        if inspect.isclass(function):
            function = self.built(function)
        if self.workload:
            function = workloads.returning(function, self.workload)
        framework = (
            "torch" if is_module(function) else files.framework_of(spec["path"], "paddle" if self.api else "torch")
        )
        device = files.device_of(spec["path"], framework)
        return self.line.adapted(function, framework, device) if self.api else function, framework, device

    def implementation(self, text: str) -> tuple[Runner, str]:
        spec = json.loads(text)
        function, framework, device = self.function_of(spec)
        return self.runner_of(function, framework, device, spec), device

    def is_composed(self, text: str) -> bool:
        spec = json.loads(text)
        if not (self.api and spec["kind"] == "torch"):
            return False
        function, framework, device = self.function_of(spec)
        counted = importlib.import_module("lastbit._paddle.counting").Counted(function)
        self.runner_of(counted, framework, device, spec)(self.problem().inputs)
        return bool(counted.operators > 1)

    @raising_faults()
    def hunt(self, spec: str, example: str, tries: int, announce: Callable[[str], None]) -> str:
        hunting = importlib.import_module("lastbit._worker.hunting")
        return str(hunting.hunt(self, json.loads(spec), json.loads(example), tries, announce))

    def runner_of(self, function: Function, framework: str, device: str, spec: dict[str, Any]) -> Runner:
        # Imported while loading, a framework's slow start is not charged to the first call.
        _adapters.named(framework)
        if framework == "torch":
            importlib.import_module("lastbit._adapters.torch_adapter").load_backend(device)
        if is_module(function):
            function.to(device)  # type: ignore[attr-defined]
        if isinstance(self.outcome, Problem):
            runner = self.outcome.runner(function, framework, [device], not self.settings.get("any_dtype"))
        else:
            runner = Runner(function, Signature.of(self.arguments), framework, [device])
        if not (self.api or self.sample):
            runner = replace(runner, order=positions(function, list(self.arguments.kwargs), self.usual))
        if self.layer_seed:
            runner = replace(runner, intercepting=self.layer_seed.around_kernel)
        if spec.get("compile"):
            runner = compiled(runner)
        if framework == "paddle":
            paddle = importlib.import_module("lastbit._adapters.paddle_adapter")
            flags = paddle.flag_values(spec.get("flags", ()))
            runner = replace(runner, surroundings=functools.partial(paddle.configuration, device, flags))
        return runner


def compiled(runner: Runner) -> Runner:
    torch = importlib.import_module("torch")
    # Each case is compiled as in a new process, whatever ran before it.
    torch.compiler.reset()
    if is_module(runner.function):
        runner.function.compile(dynamic=False)  # type: ignore[attr-defined]
        return runner
    return replace(runner, function=torch.compile(runner.function, dynamic=False))
