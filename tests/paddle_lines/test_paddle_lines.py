"""What a line gets beside a plain verdict: declines, refusals, flags, and other implementations."""

import paddle
import pytest
from table_calls import config

from lastbit._adapters import paddle_adapter
from lastbit._paddle import api

FLAG = "FLAGS_use_accuracy_compatible_kernel"

LINES = {
    "divisor": "F.avg_pool2d(f[1,2,16,16], 3, 2, 1, divisor_override=4)",
    "no row": "reduce_as(f[3,6,4], f[6,4])",
    "complex result": "fft.rfft(f[4,6])",
    "unmodelled argument": "round(f[9], decimals=2)",
    "unmodelled value": "topk(f[9], 3, sorted=False)",
    "unmodelled form": "T.reshape(f[2,6], 3, 4)",
    "repeated writes": "scatter(f[2,3], i[5], f[5,3])",
    "random": "bernoulli(f[1])",
    "dropout": "F.dropout(f[2], 0.01)",
    "uninitialised": "empty([3])",
    "both refuse": "matmul(f[2,3], f[4,5])",
    "both refuse without a row": "linalg.qr(f[6])",
    "both refuse without a formula": "masked_select(f[4], b[5])",
    "paddle refuses": "max(h[4,4])",
    "reference refuses": "amax(f[3,0], 1)",
    "huge result": 'ones([1048576,1048576], "float16")',
    "huge result of a small tensor": "tile(f[4,4], [1048576,1048576])",
    "float indices": "take_along_axis(f[3,3], f[1,3], 0)",
    "list of index tensors": "T.__getitem__(f[3,3,2], [i[20],i[20]])",
    "complex input": 'abs(Tensor([2],"complex64"))',
    "no tensor function": 'save(f[2], "saved.pdparams")',
}


@pytest.fixture(scope="module")
def run(sweep):
    return sweep([config(line) for line in LINES.values()], "--impl=paddle", "--impl=torch")


def result(run, name, side="paddle"):
    return run.results(side)[config(LINES[name])]


def test_the_divisor_of_average_pooling_is_wrong_in_paddle_only(run):
    assert result(run, "divisor")["verdict"] == "wrong"
    assert result(run, "divisor", "torch")["verdict"] == "sound"


@pytest.mark.parametrize(
    ("name", "gap"),
    [
        ("no row", "has no reference in the table"),
        ("unmodelled argument", "does not model the argument decimals"),
        ("unmodelled value", "does not model sorted=False"),
        ("unmodelled form", "does not model"),
        ("repeated writes", "does not model repeated indices"),
    ],
)
def test_a_line_without_a_reference_says_what_it_cannot_see(run, name, gap):
    own = result(run, name)
    assert (own["verdict"], own["basis"]) == ("undecided", "sampled")
    assert own["no_reference"]
    assert gap in own["reason"]
    assert "cannot show a wrong formula" in own["reason"]
    assert gap in result(run, name, "torch")["reason"]


def test_without_a_reference_a_pass_does_not_count_and_a_failure_does(sweep):
    """No row models a name that is a number, and Paddle's softplus loses its negative tail."""
    lines = [LINES["no row"], "add(f[9], f[9])", "F.softplus(f[200], 50, 200, name=3)"]
    run = sweep([config(line) for line in lines], "--rule=paddle-api-test")
    own, judged, lossy = run.results().values()
    assert [own["verdict"], judged["verdict"], lossy["verdict"]] == ["undecided", "sound", "lossy"]
    assert "own float64" in lossy["obstacle"]
    assert "rule" not in own
    assert "1 case had no independent reference" in run.output


@pytest.mark.parametrize("name", ["random", "dropout", "uninitialised"])
def test_a_random_result_is_undecided_even_if_two_runs_agree(run, name):
    assert result(run, name)["verdict"] == "undecided"
    assert "random or unspecified" in result(run, name)["obstacle"]


@pytest.mark.parametrize("name", ["both refuse", "both refuse without a row", "both refuse without a formula"])
def test_a_call_that_both_sides_refuse_is_skipped(run, name):
    assert result(run, name)["status"] == "skipped"
    assert "both sides refuse" in result(run, name)["reason"]


def test_a_call_that_one_side_refuses_is_reported(run):
    assert result(run, "paddle refuses")["status"] == "error"
    assert "float16" in result(run, "paddle refuses")["reason"]
    assert result(run, "paddle refuses", "torch")["verdict"] == "sound"
    assert result(run, "reference refuses")["verdict"] == "undecided"
    assert "accepts a call that the reference refuses" in result(run, "reference refuses")["reason"]


def test_a_huge_result_is_skipped_with_its_size(run):
    assert f"({2 << 40} bytes)" in result(run, "huge result")["reason"]
    assert f"({64 << 40} bytes)" in result(run, "huge result of a small tensor")["reason"]
    assert result(run, "huge result")["status"] == "skipped"


def test_invalid_indices_accuse_nobody(run):
    assert "indices must be integers" in result(run, "float indices")["reason"]
    own = result(run, "list of index tensors")
    assert own["verdict"] == "undecided"
    assert "It matches Paddle's own float64 run" in own["reason"]


@pytest.mark.parametrize("name", ["complex input", "complex result"])
def test_complex_tensors_are_judged_on_a_formula(run, name):
    assert (result(run, name)["verdict"], result(run, name)["basis"]) == ("sound", "formula")


def test_a_line_can_only_call_a_tensor_function(run):
    assert "paddle.save is not a public tensor function" in run.records[-1]["invalid"]
    refused = (
        "load set_flags set_device seed set_printoptions disable_static Tensor Model _C_ops.abs tensor.math.abs "
        "Tensor.__class__ Tensor.__reduce__ Tensor.register_hook Tensor.apply vision.ops.read_file hub.load jit.save "
        "utils.download.get_path_from_url linalg.__loader__ nn.functional.pad.__call__ incubate.inference nope"
    )
    assert [name for name in refused.split() if api.find(f"paddle.{name}")] == []


KERNELS = f"""
import paddle

def by_flag(x, axis):
    assert isinstance(axis, paddle.Tensor)
    return x.sum(axis) + paddle.get_flags("{FLAG}")["{FLAG}"]
"""


def test_flags_belong_to_one_implementation(sweep, tmp_path):
    """Paddle checks for NaN under one flag, which shows who ran with it."""
    (tmp_path / "kernels.py").write_text(KERNELS)
    names = ["checked=paddle:check_nan_inf=true", "paddle", "paddle:compatible", "unknown=paddle:FLAGS_nope=1"]
    options = [f"--impl={name}" for name in (*names, f"{tmp_path}/kernels.py:by_flag")]
    run = sweep([config("sum(f[40,8], i[])"), config("sum(f[41,8], i[])")], *options, "--draw=special")
    for record in run.records:
        assert record["impls"]["checked"]["status"] in ("error", "crashed")
        assert "NAN or INF" in record["impls"]["checked"]["reason"].upper().replace(" OR ", " or ")
        assert [record["impls"][name]["verdict"] for name in ("paddle", "paddle:compatible", "by_flag")] == [
            "sound"
        ] * 3
        assert "Paddle has no flag FLAGS_nope" in record["impls"]["unknown"]["reason"]


def test_flags_are_restored_after_an_error():
    def failing():
        raise LookupError(paddle.get_flags(FLAG)[FLAG])

    with pytest.raises(LookupError, match="True"):
        paddle_adapter.configured(failing, "cpu", [(FLAG, "1")])()
    assert paddle.get_flags(FLAG) == {FLAG: False}


def test_a_flag_of_the_wrong_type_is_refused():
    with pytest.raises(ValueError, match="takes a value of type bool, not 'maybe'"):
        paddle_adapter.configured(print, "cpu", [(FLAG, "maybe")])
