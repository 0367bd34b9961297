"""Kernels that a compiler or an autotuner stands behind."""

import pytest
import torch
import torch.nn.functional as F

import lastbit


def miscompiled(is_wrong):
    """A function, and its compiled form that is wrong for some widths."""

    def backend(graph, examples):
        return lambda *args: tuple(y * (1.1 if is_wrong(y.shape[-1]) else 1) for y in graph(*args))

    def function(x):
        return F.silu(x) * 2

    torch.compiler.reset()
    return function, torch.compile(function, backend=backend, dynamic=False)


@pytest.mark.parametrize("by_lastbit", [True, False])
def test_a_kernel_stays_compiled_after_many_shapes(by_lastbit):
    function, compiled = miscompiled(lambda width: width == 99)
    for x in (torch.randn(4, width) for width in range(10, 20)):
        assert lastbit.check(compiled, function, (x,)).passed if by_lastbit else compiled(x) is not None
    assert lastbit.check(compiled, function, (torch.randn(4, 99),)).verdict == "wrong"
    assert torch._dynamo.config.cache_size_limit == 8


def test_every_call_of_a_hunt_is_compiled():
    eager = []

    def function(x):
        if not torch.compiler.is_compiling():
            eager.append(x.shape)
        return F.silu(x)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="eager", dynamic=False)
    found = lastbit.hunt(compiled, F.silu, (torch.randn(4, 32),), tries=20, vary="shapes", isolate=False)
    # The example is also run eagerly, to see its operators.
    assert (found.passed, sum(found.tried.values()) > 10, set(eager) - {(4, 32)}) == (True, True, set()), found


class Tuned:
    """Triton's own autotuner around a launcher for the CPU. The fastest block is 64."""

    def __init__(self, fits=lambda x, block: True, **options):
        self.triton, self.fits, self.timed, self.launches = pytest.importorskip("triton"), fits, 0, []
        configs = [self.triton.Config({"block": block}) for block in (32, 64, 128)]
        options = {"reset_to_zero": None, "restore_value": None, "do_bench": self.time, **options}
        self.tuner = self.triton.runtime.Autotuner(self, ["x", "out", "n", "block"], configs, ["n"], **options)

    @staticmethod
    def fn():
        """The autotuner looks for the kernel's function."""

    def run(self, x, out, n, block, **_):
        if not self.fits(x, block):
            raise self.triton.OutOfResources(2, 1, "shared memory")
        self.launches.append((x.dtype, n, block))
        # In two roundings, so that it is called in a wider dtype too.
        out += x * x.sigmoid()

    def time(self, launch, quantiles):
        self.timed += 1
        launch()
        return [abs(self.launches.pop()[2] - 64)] * 3

    def kernel(self):
        def call(x):
            out = torch.zeros(x.shape)
            self.tuner.run(x, out, x.shape[-1])
            return out.to(x.dtype)

        return call


def test_the_autotuner_times_only_the_callers_own_call():
    tuned = Tuned(reset_to_zero=["out"])
    run = type(tuned.tuner).run
    found = lastbit.hunt(
        tuned.kernel(), F.silu, (torch.randn(16, 64).bfloat16(),), tries=20, vary="shapes", isolate=False
    )
    dtypes, widths, blocks = map(set, zip(*tuned.launches, strict=True))
    assert (found.passed, len(dtypes), len(widths) > 3, blocks, tuned.timed) == (True, 2, True, {64}, 3), found
    # The caller's later calls are tuned as usual.
    assert (len(tuned.tuner.cache), type(tuned.tuner).run) == (1, run)
    tuned.kernel()(torch.randn(2, 33))
    assert tuned.timed == 6


def test_a_wider_dtype_gets_a_configuration_that_fits():
    tuned = Tuned(lambda x, block: x.itemsize == 2 or block == 128, reset_to_zero=["out"])
    assert lastbit.check(tuned.kernel(), F.silu, (torch.randn(16, 64).bfloat16(),)).passed
    assert (set(tuned.launches), tuned.timed) == ({(torch.bfloat16, 64, 64), (torch.float32, 64, 128)}, 3)


def test_a_call_that_no_configuration_fits_is_refused():
    tuned = Tuned(lambda x, block: x.shape[-1] % 2 == 0, reset_to_zero=["out"])
    found = lastbit.hunt(tuned.kernel(), F.silu, (torch.randn(16, 64),), tries=10, vary="shapes")
    assert (found.passed, "OutOfResources" in found.limits[0]) == (True, True), found


def test_a_hunt_keeps_to_the_configurations_that_the_kernel_allows():
    def prune(configs, arguments, **_):
        return [config for config in configs if config.kwargs["block"] <= max(arguments["n"], 32)]

    tuned = Tuned(reset_to_zero=["out"], prune_configs_by={"early_config_prune": prune})
    assert lastbit.hunt(tuned.kernel(), F.silu, (torch.randn(16, 64),), tries=20, vary="shapes", isolate=False).passed
    assert {(width >= 64, block) for _, width, block in tuned.launches} == {(True, 64), (False, 32)}
