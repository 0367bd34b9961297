"""The reports, the stored formats and the terminal."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import jsonschema
import pytest
from cli_support import COMMAND, EXAMPLE, ROOT, case, in_process, lastbit, records_in, tensor, write_cases
from playwright.sync_api import expect, sync_playwright
from safetensors.numpy import load_file

# Written by release 0.1.0. Never regenerate it: every later release must open it.
STORED = Path(__file__).with_name("stored")
MARKUP = "</script><img src=x onerror=\"document.title='ran'\"> ]]> *[a](b)* | '''\x1b[31m & 名"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("Chromium is not on PATH")
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def visit(browser):
    """Opens a folder's report. The page may raise no error, and may ask for nothing but itself."""
    context, errors, requests = browser.new_context(offline=True), [], []

    def open_report(folder):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((folder / "report.html").as_uri(), timeout=0)
        return page

    yield open_report
    context.close()
    assert (errors, [url for url in requests if not url.endswith("/report.html")]) == ([], [])


def case_ids(page):
    return [text.split()[0] for text in page.locator("#matrix td:first-child").all_inner_texts()]


def test_the_page_of_a_model_opens_its_tree_at_the_fault(located, visit):
    page = visit(located.folder)
    expect(page.locator("h1")).to_have_text("FAIL The first fault is blocks.2.norm.")
    expect(page.locator("#detail h2")).to_have_text("blocks.2.norm")
    shown = [text.split()[0] for text in page.locator(".tree .name:visible").all_inner_texts()]
    assert shown == ["Module", "the", "blocks", "0", "1", "2", "norm", "up", "act", "down", "3"]
    assert [page.locator(f"#model svg .{mark}").count() for mark in ("outside", "budget")] == [1, 1]
    verdicts = dict(zip(shown, page.locator(".tree .verdict:visible").all_inner_texts(), strict=True))
    assert verdicts["the"] == verdicts["2"] == "wrong inside" and verdicts["3"].endswith("sound")
    expect(page.locator("#model")).to_contain_text("The model is ")


def test_the_page_answers_first_then_filters_and_draws(story, visit):
    page = visit(story.folder)
    expect(page.locator("h1")).to_have_text("FAIL whole_tiles and one_pass fail, on 3 of 5 cases.")
    expect(page.locator("#standings tr", has_text="one_pass")).to_contain_text("one-pass variance")
    assert case_ids(page) == [f"cases-{line}-normal" for line in (3, 4, 5, 2, 1)]
    page.select_option("#show", "rule")
    assert case_ids(page) == ["cases-4-normal"]
    page.select_option("#show", "rounded")
    page.select_option("#who", "one_pass")
    assert case_ids(page) == ["cases-4-normal"]
    page.select_option("#show", "all")
    page.fill("#search", "from 298")
    page.click("#matrix a")
    detail = page.locator("#detail")
    for words in ("cases-5-normal", "unstable_form", "one_pass vs torch", "nearer the truth", "--only 5"):
        expect(detail).to_contain_text(words)
    expect(detail.locator("svg")).to_have_count(3)
    assert detail.locator("svg .budget").count() == 1
    assert "NaN" not in detail.inner_html()

    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_the_page_shows_one_screen_of_100_000_cases(story, visit, tmp_path, capfd):
    sound = {"schema": 1, "source": "", "draw": "", "seed": 0, "shape": [], "dtype": "", "weak": False, "pairs": {}}
    sound["impls"] = {"torch": {"verdict": "sound"}}
    many = [{**sound, "id": f"case-{nth}", "case_idx": nth} for nth in range(99_999)]
    write_cases(tmp_path / "results.jsonl", [*many, story.records[2]])
    assert in_process(capfd, "report", tmp_path).status == 1
    assert (tmp_path / "report.md").stat().st_size < 3000
    page = visit(tmp_path)
    expect(page.locator("#range")).to_have_text("1 to 25 of 100000")
    assert case_ids(page)[0] == "cases-3-normal"
    page.click("#next")
    assert case_ids(page)[0] == "case-24"
    page.fill("#search", "case-77777")
    assert case_ids(page) == ["case-77777"]


def test_names_and_messages_stay_text_and_stay_in_the_folder(visit, tmp_path):
    (tmp_path / "in").mkdir()
    cases = write_cases(tmp_path / "in/..<b>'\" $(x).json", [case(tensor([4]), p=2), case(tensor([4], MARKUP), p=2)])
    kernel = (
        f"import numpy\ndef raises(x, p): raise ValueError({MARKUP!r})\ndef zero(x, p): return numpy.zeros((), x.dtype)"
    )
    (tmp_path / "in/kernel.py").write_text(kernel, "utf-8")
    implementations = ["--impl=<i>&=in/kernel.py:raises", "--impl=..=in/kernel.py:zero"]
    run = lastbit("check", cases, "--op=p_norm", *implementations, "--save", cwd=tmp_path, out=tmp_path / "out/inner")
    assert (run.labels("<i>&"), run.labels("..")) == (["error", "skipped"], ["wrong", "skipped"])
    assert "\x1b" not in run.out + run.err
    [folder] = (run.folder / "cases").iterdir()
    assert len(list(folder.glob("*.safetensors"))) == 3
    assert sorted(path.name for path in [*tmp_path.iterdir(), *(tmp_path / "out").iterdir()]) == ["in", "inner", "out"]

    page, readable = visit(run.folder), MARKUP.partition("\x1b")[0]
    expect(page.locator("#detail")).to_contain_text(readable)
    assert (page.locator("img, i").count(), page.title()) == (0, "lastbit report")
    assert readable in ET.parse(run.folder / "junit.xml").find(".//error").text
    for markdown in (run.folder / "report.md", folder / "analysis.md"):
        prose = re.sub(r"```.*?```", "", markdown.read_text("utf-8"), flags=re.S)
        assert ("<" in prose, "[a](b)" in prose, "onerror" in prose) == (False, False, True)

    again = subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True, text=True)
    assert (again.returncode, again.stdout.splitlines()[0]) == (1, "FAIL  .. is wrong.")
    command = re.search(r"```\nlastbit (.*)\n```", (folder / "analysis.md").read_text("utf-8"))[1]
    words = subprocess.run(["sh", "-c", f"printf '%s\\n' {command}"], capture_output=True, text=True).stdout
    assert words.splitlines() == run.records[0]["reproduce"]


def test_junit_counts_what_it_lists(story):
    suite = ET.parse(story.folder / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), len(suite)) == ("20", "3", 20)
    failed = {(test.get("classname"), test.get("name")) for test in suite if test.find("failure") is not None}
    assert failed == {
        ("whole_tiles", "cases-3-normal"),
        ("whole_tiles", "cases-4-normal"),
        ("one_pass", "cases-5-normal"),
    }


def test_results_follow_the_published_schema(story, capfd):
    schema = json.loads(in_process(capfd, "schema").out)
    assert schema == json.loads((ROOT / "docs/results.schema.json").read_text()), "run `lastbit schema` again"
    validator = jsonschema.Draft202012Validator(schema)
    for record in story.records + records_in(STORED):
        validator.validate(record)
    assert not validator.is_valid({**record, "impls": {"torch": {"verdict": "fine"}}})


def test_stored_results_still_open(visit, tmp_path, capfd):
    shutil.copy(STORED / "results.jsonl", tmp_path)
    run = in_process(capfd, "report", tmp_path)
    assert run.status == 2
    assert run.out.startswith("FAIL  one-pass: 1 lossy, 1 skipped, 1 sound.")
    suite = ET.parse(tmp_path / "junit.xml").find("testsuite")
    for kind, count in [("failure", "failures"), ("error", "errors"), ("skipped", "skipped")]:
        assert len(suite.findall(f".//{kind}")) == int(suite.get(count))
    assert suite.get("errors") == "2"
    assert len(case_ids(visit(tmp_path))) == 3


@pytest.mark.parametrize(
    ("content", "cause"), [("", "no results"), ("{}\n", ":1: not a result"), ('{"schema": 2}\n', "schema 2")]
)
def test_other_files_are_not_taken_for_results(tmp_path, capfd, content, cause):
    (tmp_path / "results.jsonl").write_text(content)
    run = in_process(capfd, "report", tmp_path)
    assert (run.status, cause in run.err) == (2, True), run.err


def test_a_seed_always_draws_the_same_values(tmp_path):
    """Users store seeds. The first values of each draw, as release 0.1.0 gave them."""
    cases = write_cases(
        tmp_path / "c.json", [case(tensor([1, 2, 2]), tensor([2], name="bias", range=[2, 3]), num_groups=1)]
    )
    pinned = json.loads((STORED / "draws.json").read_text())
    draws = [f"--draw={draw}" for draw in pinned]
    lastbit("check", cases, "--op=group_norm", "--seed=7", "--save", *draws, out=tmp_path)
    for draw, values in pinned.items():
        inputs = load_file(tmp_path / f"cases/c-1-{draw}/inputs.safetensors")
        assert [*inputs["x"].ravel().tolist(), *inputs["bias"].tolist()] == values, draw


def test_a_baseline_shows_what_changed_although_lines_moved(tmp_path, capfd):
    lines = (EXAMPLE / "cases.jsonl").read_text().splitlines()
    for name, spec, order in [("old", "lastbit", lines), ("new", "plan:one-pass", lines[::-1])]:
        cases = write_cases(tmp_path / "cases.json", order)
        lastbit("check", cases, "--op=group_norm", f"--impl=ours={spec}", "--case-folders=0", out=tmp_path / name)
    worse = in_process(capfd, "report", tmp_path / "new", "--baseline", tmp_path / "old")
    assert (worse.status, worse.out.splitlines()[0]) == (1, "FAIL  2 results got worse, 0 got better, and 3 stayed.")
    assert "cases-1-normal  ours: sound -> lossy" in worse.out
    better = in_process(capfd, "report", tmp_path / "old", "--baseline", tmp_path / "new")
    assert (better.status, "cases-5-normal  ours: lossy -> sound" in better.out) == (0, True)
    assert in_process(capfd, "report", tmp_path / "old", "--baseline", STORED).status == 2


def on_a_terminal(folder, stream, **environment):
    """What a run writes to one stream when that is a terminal."""
    ours, theirs = pty.openpty()
    inherited = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    check = ["check", EXAMPLE / "cases.jsonl", "--op=group_norm", "--overwrite", "--out", folder]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, stream: theirs}
    subprocess.run([*COMMAND, *check], env={**inherited, "TERM": "xterm", **environment}, check=True, **streams)
    os.set_blocking(ours, False)
    text = os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours), os.close(theirs)
    return text


def test_colour_and_progress_appear_only_on_a_terminal(story, tmp_path):
    assert ("\x1b" in story.out, story.err) == (False, "")
    assert "\x1b[32m" in on_a_terminal(tmp_path, "stdout")
    assert on_a_terminal(tmp_path, "stdout", NO_COLOR="1").startswith("PASS")
    assert "/5" in on_a_terminal(tmp_path, "stderr")


@pytest.mark.parametrize(("arguments", "status"), [(["schema"], 0), (["--help"], 0), (["diff", "none", "none"], 2)])
def test_a_closed_pipe_is_no_error(arguments, status):
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([*COMMAND, *arguments], stdout=writer, stderr=writer).returncode == status
    os.close(writer)


@pytest.mark.parametrize("command", ["check", "explain", "audit", "diff", "judge", "report"])
def test_help_has_examples(capfd, command):
    assert f"\n  lastbit {command} " in in_process(capfd, command, "--help").out
