"""A record repeats its call in one spelling, which shows how the line was read. No line here starts Paddle."""

import pytest

T = 'Tensor([2, 3],"float32")'
STRIDED = 'Tensor([2, 3],"float32",is_contiguous=False,strides=[1, 2])'

SPELLINGS = {
    'Tensor(paddle.Size([2, 3]),"float32")': T,
    'Tensor([2,3],"float32",place=Place(gpu:0))': T,
    'Tensor([2, 3],"float32",place=Place(cpu),is_contiguous=False,strides=[1, 2])': STRIDED,
    'Tensor([],"uint16")': 'Tensor([],"bfloat16")',
    f"list[{T},list[],tuple(1,),]": f"list[{T},list[],tuple(1)]",
    "[1, -2]": "list[1,-2]",
    "slice(None,-1,2)": "slice(None,-1,2)",
    "9223372036854775807": "9223372036854775807",
    "-9007199254740993": "-9007199254740993",
    "1e-08": "1e-8",
    "1e+20": "1e20",
    "0.": "0.0",
    ".5": "0.5",
    "-0.0": "-0.0",
    "nan": "nan",
    "-math.inf": "-math.inf",
    "complex(1,-2.5)": "complex(1.0,-2.5)",
    "1.5-2j": "complex(1.5,-2.0)",
    "float(3)": "3.0",
    "int(3.9)": "3",
    "bool(0)": "False",
    "Ellipsis": "Ellipsis",
    "Dtype(float16)": "Dtype(float16)",
    "VarType(FP32)": "Dtype(float32)",
    "type(numpy.bool_)": "Dtype(bool)",
    "type(int)": "Dtype(int64)",
    "type(float)": "Dtype(float64)",
    "Place(gpu:1)": "Place(gpu:1)",
    '"ij,jk->(ik)\\"': '"ij,jk->(ik)\\"',
    "axis = None": "axis=None",
}

MALFORMED = {
    "W0120 12:00:00 gpu_resources.cc:119] device 0": "neither a JSON case nor a call",
    "paddle.logical_or": "neither a JSON case nor a call",
    'paddle.abs(Tensor([2, 3],"floa': 'a closing "',
    f"paddle.abs({T}, )paddle.abs({T}, )": "the end of the line at column 39",
    f"paddle.abs({T} 3)": 'expected "," or ")"',
    'paddle.abs(Tensor([-1],"float32"), )': "a size",
    'paddle.abs(Tensor([2],"float33"), )': "unknown dtype",
    'paddle.abs(Tensor([2],"float32",is_contiguous=False,strides=[1,1]), )': "as many strides as axes",
    'paddle.abs(__import__("os"), )': "expected a value at column 12",
    f"paddle.abs({T}, slice(1,2), )": "slice()",
    "paddle.abs(" + "list[" * 1000: "less nesting",
}


@pytest.fixture(scope="module")
def records(sweep):
    lines = [f"paddle.abs({T}, {value}{end})" for value in SPELLINGS for end in ("", ", ")] + list(MALFORMED)
    run = sweep(lines, "--memory-limit=1")
    assert run.status == 2
    return dict(zip(lines, run.records, strict=True))


@pytest.mark.parametrize("value", SPELLINGS)
def test_a_value_is_read_with_or_without_a_last_comma(records, value):
    for end in ("", ", "):
        assert records[f"paddle.abs({T}, {value}{end})"]["call"] == f"paddle.abs({T}, {SPELLINGS[value]}, )"


@pytest.mark.parametrize("line", MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_line_is_reported_with_its_number(records, line):
    assert f"calls.txt:{list(records).index(line) + 1}: " in records[line]["invalid"]
    assert MALFORMED[line] in records[line]["invalid"]
