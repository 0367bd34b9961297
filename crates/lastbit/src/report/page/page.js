
const MEANINGS = {
  sound: ["✓", "as accurate as float32 arithmetic with one final rounding"],
  rounded: ["≈", "right mathematics; it loses no more than rounding every step would, so it passes unless the run is strict"],
  lossy: ["▼", "right mathematics, but it loses digits that it need not; it fails"],
  wrong: ["✗", "it computes something else; no rounding explains it"],
  undecided: ["?", "no trustworthy truth could be had"],
  error: ["!", "it raised an error, or gave an output of the wrong shape or dtype"],
  crashed: ["!", "it killed its process"],
  timeout: ["!", "it did not answer in time"],
  skipped: ["–", "it was not run, which is no pass"],
};
const PAGE = 25, UNREMARKABLE = 5;

const data = JSON.parse(document.getElementById("data").textContent), head = data.pop();
const cases = data.map(([id, call, rank, weak, cells, details, module]) => ({ id, call, rank, weak, cells, details, module })).sort((a, b) => a.rank - b.rank);
const names = head.names;
const byId = (id) => document.getElementById(id);
const tag = (verdict, count = "") => element("span", { class: `tag ${verdict}` }, `${MEANINGS[verdict][0]} ${count}${verdict}`);
const list = (lines) => lines.length > 0 && element("ul", {}, lines.map((line) => element("li", {}, line)));
const row = (kind, cells) => element("tr", {}, cells.map((cell) => element(kind, {}, cell)));
const disagrees = ([, verdict, passed]) => passed !== null && verdict !== "undecided" && passed !== ["sound", "rounded"].includes(verdict);

let matching = cases, first = 0, chosen = null;

function pairTable(pairs) {
  const columns = [["max abs", "max_abs_diff"], ["mean abs", "mean_abs_diff"], ["max ulps", "max_ulp_diff"], ["matched_ratio", "matched_ratio"], ["MERE", "MERE"], ["share of equal bits", "bit_equal_ratio"]];
  const rows = Object.entries(pairs).map(([name, pair]) =>
    row("td", [name.replace("_vs_", " vs ") + (pair.output ? `, ${pair.output}` : ""), pair.passed ? "passes" : element("b", {}, "fails"), ...columns.map(([, key]) => short(pair[key]))]));
  return rows.length > 0 && element("div", { class: "scroll" }, element("table", {}, row("th", ["Pair", head.rule, ...columns.map(([title]) => title)]), rows));
}

function card([name, outcomes], lines, verdict) {
  const worst = (outcomes.outputs || []).find((output) => output.verdict === outcomes.verdict), plan = outcomes.plan;
  return element("div", { class: "card" },
    element("h3", {}, name, " ", tag(verdict)), " ", element("span", { class: "reason" }, outcomes.reason), list(lines),
    worst && worst.picture && charts(worst.picture),
    plan && [element("p", {}, plan.summary), plan.steps.length > 0 && element("pre", {}, plan.steps.join("\n")), list(plan.ambiguities),
      plan.differences && plan.differences.length > 0 && [element("p", {}, "From the first implementation's plan to this one:"), element("pre", {}, plan.differences.join("\n"))],
      plan.source && element("details", {}, element("summary", {}, "The plan as source code"), element("pre", {}, plan.source))]);
}

const SEVERITY = ["wrong", "lossy", "crashed", "timeout", "error", "undecided", "rounded", "skipped", "sound"];

function showDetails(entry) {
  const details = (chosen = entry).details;
  const sentences = [details.invalid, ...(details.audit ? details.audit.answer : []), ...details.story].filter(Boolean);
  const results = entry.cells.map(([name, verdict], nth) => ({ name, verdict, lines: details.lines[nth] }))
    .sort((a, b) => SEVERITY.indexOf(a.verdict) - SEVERITY.indexOf(b.verdict));
  byId("detail").replaceChildren(element("div", {},
    element("h2", {}, entry.id), element("p", { class: "muted" }, details.call, details.source && `, at ${details.source}`), list(sentences),
    results.map(({ name, verdict, lines }) => card([name, details.impls[name]], lines, verdict)), pairTable(details.pairs),
    details.shrunk && element("p", {}, `It also fails as small as ${details.shrunk}`),
    details.command && [element("p", {}, "To run this case again:"), element("pre", {}, details.command)]));
}

function caseLink(entry, text = entry.id) {
  if (!entry.details) return text;
  const link = element("a", { href: "#detail" }, text);
  link.addEventListener("click", () => { showDetails(entry); showMatrix(); });
  return link;
}

function standingRow({ name, counts, worst }) {
  const tally = SEVERITY.map((verdict) => [verdict, counts[head.labels.indexOf(verdict)]]).filter(([, count]) => count > 0);
  const example = worst.label !== "sound" && [" (", caseLink(cases.find((entry) => entry.id === worst.id)), ")"];
  return row("td", [element("b", {}, name), tally.map(([verdict, count]) => [tag(verdict, `${count} `), " "]), [worst.why, example]]);
}

function caseRow(entry) {
  const cells = names.map((name) => entry.cells.find((cell) => cell[0] === name)).map((cell) =>
    cell && [tag(cell[1]), cell[2] !== null && (!cell[2] || disagrees(cell)) && element("small", {}, `${disagrees(cell) ? "but " : ""}${cell[2] ? "passes" : "fails"} the rule`)]);
  const line = row("td", [[caseLink(entry), entry.weak && " (weak)", element("small", {}, entry.call)], ...cells]);
  line.classList.toggle("chosen", entry === chosen);
  return line;
}

function showMatrix() {
  byId("matrix").replaceChildren(row("th", ["Case", ...names]), ...matching.slice(first, first + PAGE).map(caseRow));
  byId("range").textContent = matching.length ? `${first + 1} to ${Math.min(first + PAGE, matching.length)} of ${matching.length}` : "No case matches";
  byId("range").hidden = matching.length > 0 && matching.length <= PAGE;
  byId("previous").hidden = first === 0;
  byId("next").hidden = first + PAGE >= matching.length;
}

function filter() {
  const [words, show, who] = [byId("search").value.toLowerCase(), byId("show").value, byId("who").selectedIndex - 1];
  const shows = (entry, cell) => show === "all" || show === cell[1] || (show === "notable" && entry.rank < UNREMARKABLE) || (show === "rule" && disagrees(cell));
  matching = cases.filter((entry) =>
    entry.cells.some((cell) => (who < 0 || cell[0] === names[who]) && shows(entry, cell)) && (entry.id + " " + entry.call).toLowerCase().includes(words));
  first = 0;
  showMatrix();
}

const used = head.labels.filter((_, nth) => head.standings.some(({ counts }) => counts[nth] > 0));
const option = (value, text) => element("option", { value }, text);
byId("status").append(element("span", { class: `tag ${head.status}` }, head.status), " ", head.headline);
byId("standings").append(row("th", ["Implementation", "Cases", "At its worst"]), ...head.standings.map(standingRow));
byId("remarks").append(...head.remarks.map((sentence) => element("li", {}, sentence)));
byId("rule").append(head.rule_decides ? `Here, though, the acceptance rule ${head.rule} decides what fails.`
  : names.length > 1 ? `For comparison, each is also held to ${names[0]} under ${head.rule}, an acceptance rule with fixed tolerances.` : "");
byId("legend").append(...used.flatMap((verdict) => [element("dt", {}, tag(verdict)), element("dd", {}, MEANINGS[verdict][1])]));
byId("show").append(option("all", "all cases"), option("notable", "those that need a look"), option("rule", "where rule and verdict disagree"), ...used.map((verdict) => option(verdict, verdict)));
byId("who").append(option("", "any"), ...names.map((name) => option(name, name)));
byId("provenance").append(element("p", {}, head.provenance), !cases[0]?.module ? element("p", {}, head.command) : "");
for (const id of ["search", "show", "who"]) byId(id).addEventListener("input", filter);
for (const [id, step] of [["previous", -PAGE], ["next", PAGE]]) byId(id).addEventListener("click", () => { first += step; showMatrix(); });
if (cases.length > 0 && cases[0].details) showDetails(cases[0]);
showMatrix();
