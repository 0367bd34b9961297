"""Case files as people save them, and bad ones."""

import json
import os
import re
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
    "cr": LINES.replace("\n", "\r").encode(),
    "cr cr lf": LINES.replace("\n", "\r\r\n").encode(),
    "upper keys": re.sub(r'"\w+":', lambda key: key[0].upper(), LINES).encode(),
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
    assert (run.status, run.err, len(found["clean"])) == (0, "", 2)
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
    ({"note": []}, '"inputs"'),
    (case(tensor([2, 6], range=[1, 2], Range=[3, 4]), num_groups=3), "two spellings"),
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


def test_an_unknown_key_is_named_once_with_the_nearest_known_one(tmp_path):
    public = {"required": True, "backward": False, "align_32B": None, "outlier_values": None, "range_values": [1, 2]}
    lines = [
        {"id": 0, "api": "pytorch", "outputs": None, **case(tensor([4], **public), p=2)},
        case(tensor([4], rnage=[298, 302]), p=2),
        case(tensor([5], rnage=[298, 302]), p=2),
        {"range": [1, 2], **case(tensor([4]), p=2)},
        {"inputs": [tensor([4]), {"name": "p", "type": "attr", "vlaue": 2}]},
    ]
    cases = write_cases(tmp_path / "cases.json", lines)
    misspelt, misplaced, missing, error = lastbit("check", cases, "--op=p_norm", out=tmp_path / "out").err.splitlines()
    assert misspelt == (
        f'lastbit: {cases}:2: the unknown key "rnage" of a tensor is ignored; the nearest known key is "range"'
    )
    assert misplaced.startswith(f'lastbit: {cases}:4: the unknown key "range" of a case')
    assert (missing.endswith('key is "value"'), error.endswith('it has no "value"')) == (True, True)


@pytest.mark.parametrize("ending", ["\r", "\r\n", "\r\r\n"])
def test_paddle_lines_keep_their_numbers_under_any_line_end(tmp_path, ending):
    lines = ["# 注", 'paddle.abs(Tensor([64],"float32"), )', "", 'paddle.exp(Tensor([64],"float32"), )']
    (tmp_path / "calls.txt").write_bytes(ending.join(lines).encode("gbk"))
    # The memory limit skips each case, so Paddle need not start.
    run = lastbit("check", tmp_path / "calls.txt", "--memory-limit=1", out=tmp_path / "out")
    assert [(record["case_idx"], record["call"]) for record in run.records] == [(2, lines[1]), (4, lines[3])]


def test_a_few_words_in_gbk_are_read_as_gbk(tmp_path):
    words = ["均值", "用例", "边界 情况", "淺", "测试"]
    for nth, word in enumerate(words):
        (tmp_path / f"{nth}.txt").write_bytes(f'paddle.abs(Tensor([64],"float32"), name="{word}", )'.encode("gbk"))
    run = lastbit("check", tmp_path, "--memory-limit=1", out=tmp_path / "out")
    assert [record["call"].split('"')[-2] for record in run.records] == words


def test_files_of_one_name_have_sources_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, p in [("suite/a/cases.json", 1), ("suite/a/other.json", 1), ("elsewhere/cases.json", 2)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_cases(tmp_path / name, [case(tensor([4]), p=p)])
    (tmp_path / "suite/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "suite/a/loop").symlink_to(tmp_path / "suite")
    run = lastbit("check", "suite", "--op=p_norm", out=tmp_path / "new")
    assert [record["source"] for record in run.records] == ["a/cases.json", "b/cases.json", "other.json"]

    lastbit("check", "suite/b/cases.json", "--op=p_norm", out=tmp_path / "old")
    assert "and 1 stayed" in lastbit("report", "new", "--baseline=old").out


def test_a_task_with_groups_of_inputs_has_a_case_for_each_line_beside_it(tmp_path):
    (task := tmp_path / "task.py").write_text("def get_input_groups(): ...")
    write_cases(tmp_path / "task.json", [GOOD, "", GOOD, GOOD])
    # With --op a task is refused, so PyTorch need not start.
    run = lastbit("check", task, "--op=group_norm", out=tmp_path / "out")
    assert [record["id"] for record in run.records] == ["task-1-task", "task-2-task", "task-3-task"]
