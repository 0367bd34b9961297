"""No tool loses a file of the user's, or says PASS for what it has not judged."""

import json

import numpy as np
import pytest
import torch
from cli_support import case, in_process, lastbit, norm_cases, tensor, write_cases

from lastbit import Plan, hunt, locate, record


@pytest.fixture
def check(tmp_path):
    def run(*options, lengths=(4, 8)):
        cases = norm_cases(tmp_path / "cases.jsonl", lengths)
        return lastbit("check", cases, "--op=p_norm", "--save", *options, out=tmp_path / "out")

    return run


def test_overwriting_keeps_what_the_user_added_or_edited(tmp_path, check, capfd):
    out = check().folder
    names = ["report.md", "cases/cases-1-normal/notes.txt", "cases/cases-1-normal/truth.safetensors"]
    for name in names:
        (out / name).write_text("mine")
    run = check("--overwrite", lengths=[4])
    assert (run.status, "the new one is" in run.err) == (0, True)
    assert in_process(capfd, "report", out).status == 0
    assert [(out / name).read_text() for name in names] == ["mine"] * 3
    assert sorted(path.name for path in out.glob("*.md")) == ["report.md", "report_2.md"]
    assert not (out / "cases/cases-2-normal").exists()


@pytest.mark.parametrize("resumes", [False, True])
def test_overwriting_keeps_a_copy_of_edited_results_only(check, resumes):
    out = check().folder
    check("--overwrite")
    assert not list(out.glob("*.old"))
    edited = (out / "results.jsonl").read_text().replace('{"schema":1,', '{"schema":1,"mine":1,')
    (out / "results.jsonl").write_text(edited)
    assert not resumes or check("--resume").status == 0
    assert "results.jsonl.old" in check("--overwrite").err
    assert (out / "results.jsonl.old").read_text() == edited != (out / "results.jsonl").read_text()


def test_a_folder_without_its_list_gets_new_reports_and_keeps_the_old(check):
    out = check().folder
    (out / ".lastbit-files").unlink()
    before = (out / "report.md").read_text()
    check("--overwrite", lengths=[4])
    assert before == (out / "report.md.old").read_text() != (out / "report.md").read_text()


@pytest.mark.parametrize("option", ["--overwrite", "--resume"])
def test_the_results_of_another_program_are_kept(tmp_path, check, option):
    (tmp_path / "out").mkdir()
    (theirs := tmp_path / "out/results.jsonl").write_text('{"loss": 1}')
    assert (check(option).status, theirs.read_text()) == (2, '{"loss": 1}')


def test_a_hunt_removes_its_test_only_if_nobody_has_edited_it(tmp_path):
    x, test = torch.randn(4, 8), tmp_path / "test_hunted.py"
    failed, passed = (hunt(lambda x, n=n: x[:, :n].sum(), torch.sum, x, tries=4, vary="shapes") for n in (8, None))
    failed.save(tmp_path)
    passed.save(tmp_path)
    assert not test.exists()
    failed.save(tmp_path)
    test.write_text("completed")
    passed.save(tmp_path)
    failed.save(tmp_path)
    assert (test.read_text(), (tmp_path / "test_hunted_2.py").read_text()) == ("completed", failed.test)


def test_a_models_edited_case_is_kept_whole(tmp_path):
    where = locate(torch.nn.Tanh(), torch.nn.Sigmoid(), torch.randn(8))
    where.save(tmp_path)
    (edited,) = tmp_path.glob("faults/*/original.py")
    edited.write_text("mine")
    where.save(tmp_path)
    (new,) = tmp_path.glob("faults/*/replay.sh")
    assert (edited.read_text(), new.with_name("original.py").read_text() != "mine") == ("mine", True)


@pytest.mark.parametrize("option", ["--api=abs,sofmax", "--dtype=float32,float16"])
def test_a_filter_that_matches_nothing_is_an_error(tmp_path, option):
    lines = write_cases(tmp_path / "lines.txt", ['paddle.abs(Tensor([4],"float32"))'])
    run = lastbit("check", lines, option, out=tmp_path / "out")
    assert (run.status, option.partition(",")[2] in run.err) == (2, True)


def test_a_baseline_hides_no_new_crash_and_no_interruption(tmp_path, capfd):
    cases = write_cases(tmp_path / "cases.jsonl", [case(tensor([4]), p=2)])
    (old,) = lastbit("check", cases, "--op=p_norm", out=tmp_path / "old").records
    crashed = {**old, "id": "new", "call": "new", "impls": {"lastbit": {"status": "crashed"}}}
    for records, status in (([old, crashed], 1), ([{**old, "run": {"planned": 2}}], 2)):
        new = write_cases(tmp_path / "new.jsonl", records)
        assert in_process(capfd, "report", new, "--baseline", tmp_path / "old").status == status


@pytest.mark.parametrize(
    ("name", "text", "status"),
    [
        ("y.txt", "1.5e0\n{}\n", 2),
        ("y.csv", "first,second\n1,{}\n", 2),
        ("y.json", "[[1, nan], [2, {}]]", 2),
        ("config.json", '{{"layers": {}, "heads": 2}}', 0),
        ("run.log", "1 2 {}", 0),
        (".y.npy", None, 2),
    ],
)
def test_diff_is_incomplete_while_numbers_go_unread(tmp_path, capfd, name, text, status):
    for side, value in (("a", 1), ("b", 2)):
        (tmp_path / side).mkdir()
        np.save(tmp_path / side / "x.npy", np.ones(4))
        (tmp_path / side / name).write_text(text.format(value)) if text else np.save(tmp_path / side / name, [value])
    assert in_process(capfd, "diff", tmp_path / "a", tmp_path / "b").status == status
    assert in_process(capfd, "diff", tmp_path / "a", tmp_path / "a").status == 0


def test_diff_is_incomplete_if_expected_data_of_an_unknown_kind_is_missing(tmp_path, capfd):
    for side in "ab":
        (tmp_path / side).mkdir()
        np.save(tmp_path / side / "x.npy", np.ones(4))
    np.arange(64.0).tofile(tmp_path / "b/y.dat")
    assert in_process(capfd, "diff", tmp_path / "a", tmp_path / "b").status == 2


def plan_with(tmp_path, nodes):
    nodes = [{"op": {"input": 0}, "shape": [1]}, *nodes]
    outputs = [{"name": "output", "node": len(nodes) - 1, "dtype": "float32"}]
    formula = {"inputs": [{"name": "x", "dtype": "float32", "shape": [1]}], "nodes": nodes, "outputs": outputs}
    plan = {"version": 2, "working": "float32", "steps": {}, "formula": {**formula, "labels": {}}}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    return tmp_path / "plan.json"


def test_a_plan_runs_up_to_its_limits_and_is_refused_beyond(tmp_path):
    def chain(length):
        return plan_with(tmp_path, [{"op": {"map": "neg"}, "args": [n], "shape": [1]} for n in range(length)])

    assert Plan.load(chain(1 << 14)).run(np.ones(1, "f4")) == 1
    with pytest.raises(ValueError, match=r"plan\.json: .*chain of more than"):
        Plan.load(chain((1 << 14) + 1))
    with pytest.raises(ValueError, match="node 1 has more than"):
        Plan.load(plan_with(tmp_path, [{"op": "position", "shape": [1 << 36]}]))
    with (tmp_path / "plan.json").open("wb") as file:
        file.truncate(65 << 20)
    with pytest.raises(ValueError, match="longer than 64 MiB"):
        Plan.load(tmp_path / "plan.json")


def test_a_dump_is_refused_beyond_its_limits(tmp_path, capfd):
    model, dump = torch.nn.Tanh(), tmp_path / "dump.json"
    with record(model, tmp_path):
        model(torch.ones(2))
    entry = json.loads(dump.read_text())["data"]["Module.Tanh.forward.0"]
    (tmp_path / "construct.json").unlink()
    dump.write_text(json.dumps({"data": {f"Module.{'a.' * n}Tanh.forward.0": entry for n in range(130, -1, -1)}}))
    with pytest.raises(ValueError, match="calls nest deeper than 128"):
        locate(tmp_path, model)
    for spoil, words in ((lambda f: f.write("[" * 10**5), "nests deeper"), (lambda f: f.truncate(2 << 30), "longer")):
        with dump.open("w") as file:
            spoil(file)
        with pytest.raises(ValueError, match=words):
            locate(tmp_path, model)
        run = in_process(capfd, "diff", tmp_path, tmp_path, "--first")
        assert (run.status, words in run.err) == (2, True)
    dump.unlink()
    with pytest.raises(FileExistsError, match="a part of one"), record(model, tmp_path):
        pass
