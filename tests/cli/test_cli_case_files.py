"""Case files as people save them, and bad ones."""

import json
import os
import sys

import pytest
from cli_support import case, lastbit, tensor, write_cases

CASES = [
    {"note": "均值很大", **case(tensor([2, 4, 5], "float16", range=[8, 9]), num_groups=2)},
    case(tensor([1, 6, 3], "float16"), tensor([6], "float16", "weight"), num_groups=3, eps=1e-3),
]
LINES = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in CASES)
FORMS = {
    "clean": LINES.encode(),
    "marked": LINES.encode("utf-8-sig"),
    "joined": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(keepends=True)),
    "utf-16": LINES.encode("utf-16"),
    "utf-16-be unmarked": LINES.encode("utf-16-be"),
    "gbk": LINES.encode("gbk"),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "unterminated": LINES.rstrip().encode(),
    "commented": ("# GroupNorm\n\n" + LINES.replace("\n", "\n  // next\n\n")).encode(),
    "array": json.dumps(CASES).encode(),
    "array of lines": ("[\n" + ",\n".join(LINES.splitlines()) + "\n]\n").encode(),
    "pretty array": json.dumps(CASES, indent=2).encode(),
    "pretty objects": "\n".join(json.dumps(line, indent="\t") for line in CASES).encode(),
    "用例 文件": LINES.encode(),
    **{f"as {name}": LINES.replace("float16", name).encode() for name in ("fp16", "half", "torch.float16", "FLOAT16")},
}


def test_every_form_gives_the_results_of_the_clean_file(tmp_path):
    (folder := tmp_path / "我的 cases").mkdir()
    for name, content in FORMS.items():
        (folder / f"{name}.json").write_bytes(content)
    run = lastbit("check", folder, "--op=group_norm", "--impl=lastbit", "--impl=plan:eager", out=tmp_path / "结果 1")
    found = {name: [(r["impls"], r["pairs"]) for r in run.records if r["source"] == f"{name}.json"] for name in FORMS}
    assert (run.status, len(found["clean"])) == (0, 2)
    assert [name for name in FORMS if found[name] != found["clean"]] == []


GOOD = case(tensor([2, 6, 5]), num_groups=3)
BAD = [
    (json.dumps(GOOD)[:-9], "bad JSON"),
    (json.dumps(GOOD) * 2, "bad JSON"),
    (case(tensor([2, 6], "float17"), num_groups=3), 'unknown dtype "float17"'),
    (case(tensor([2, 6, 5]), num_groups=4), "divi"),
    (case(tensor([2, 6, 5])), "num_groups"),
    (case(tensor([2, 6, 5]), tensor([5], name="weight"), num_groups=3), "weight"),
    (case(tensor([2, -6]), num_groups=3), "shape"),
    (case(tensor([2**40, 2**40]), num_groups=1), "overflows"),
    (case(tensor([2, 6], range=[3, 1]), num_groups=3), "range"),
    (case(tensor([2, 6]), tensor([2, 6]), num_groups=3), "given twice"),
    ({"input": []}, '"inputs"'),
    ('{"inputs": ' + "[" * 100_000, "recursion limit"),
    ('{"inputs": "' + "x" * (2 << 20) + '"}', "longer than 1 MiB"),
]


def test_each_bad_line_is_named_and_the_others_still_run(tmp_path):
    cases = write_cases(tmp_path / "cases.json", [GOOD, *(line for line, _ in BAD), GOOD])
    run = lastbit("check", cases, "--op=group_norm", out=tmp_path / "out")
    assert (run.status, run.labels("lastbit")) == (2, ["sound", *["skipped"] * len(BAD), "sound"])
    assert run.out.startswith("INCOMPLETE")
    for number, ((_, cause), message) in enumerate(zip(BAD, run.err.splitlines(), strict=True), start=2):
        assert message.startswith(f"lastbit: {cases}:{number}: ")
        assert cause in message


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"\x93NUMPY\x01\x00v\x00{", "not a text file")]
)
def test_an_unreadable_file_does_not_stop_the_others(tmp_path, content, cause):
    good, bad = write_cases(tmp_path / "good.json", [GOOD, GOOD]), tmp_path / "bad.json"
    if content:
        bad.write_bytes(content)
    run = lastbit("check", bad, good, "--op=group_norm", "--only=2", out=tmp_path / "out")
    assert (run.status, run.labels("lastbit")) == (2, ["skipped", "sound"])
    assert f"{bad}: " in run.err
    assert cause in run.err


def test_a_case_too_big_is_skipped_with_its_size_and_is_no_pass(tmp_path):
    cases = write_cases(tmp_path / "cases.json", [case(tensor([1 << 20, 1 << 20]), p=2), case(tensor([300]), p=2)])
    run = lastbit("check", cases, "--op=p_norm", out=tmp_path / "some")
    assert (run.status, run.labels("lastbit")) == (0, ["skipped", "sound"])
    assert "4.00 TiB" in run.records[0]["impls"]["lastbit"]["reason"]
    assert "no pass" in run.out
    assert lastbit("check", cases, "--op=p_norm", "--memory-limit=1K", out=tmp_path / "none").status == 2


def test_a_pretty_printed_case_is_counted_but_its_message_names_its_line(tmp_path):
    (cases := tmp_path / "cases.json").write_text(json.dumps([GOOD, case(tensor([2, 6]), num_groups=4)], indent=2))
    run = lastbit("check", cases, "--op=group_norm", "--only=2", out=tmp_path / "out")
    line = len(json.dumps(GOOD, indent=2).splitlines()) + 2
    assert run.err.startswith(f"lastbit: {cases}:{line}: group_norm: 4 groups")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_in_gbk_is_refused_with_the_cause(tmp_path):
    cases = write_cases(tmp_path / os.fsdecode("用例.json".encode("gbk")), [GOOD])
    run = lastbit("check", cases, "--op=group_norm", "--impl=torch", out=tmp_path / "out")
    assert (run.status, "not UTF-8" in run.err) == (2, True)
