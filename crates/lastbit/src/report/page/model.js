
// The view of a whole model, for the records of `locate` and `watch`.
const parts = cases.filter((entry) => entry.module).sort((a, b) => a.module.start - b.module.start);
const verdictOf = (entry) => entry.cells[0][1];
const fails = (entry) => !["sound", "rounded"].includes(verdictOf(entry));
const worstOf = (verdicts) => SEVERITY.find((verdict) => verdicts.includes(verdict));
const sizeOf = (value) => (typeof value === "string" ? Infinity : value ?? null);

function layerChart() {
  const [width, height, left, top, bottom] = [1060, 220, 52, 22, 186];
  const points = parts.slice().sort((a, b) => a.module.end - b.module.end)
    .map((entry, nth) => ({ entry, x: left + 8 + ((width - left - 16) * (nth + 0.5)) / parts.length, own: sizeOf(entry.module.own), inherited: sizeOf(entry.module.inherited) }));
  const logs = points.flatMap(({ own, inherited }) => [own, inherited]).filter((size) => size > 0 && size < Infinity).map(Math.log10);
  if (!points.some(({ own, inherited }) => own > 0 || inherited > 0)) return null;
  const high = Math.ceil(logs.reduce((a, b) => Math.max(a, b), -16)), low = Math.min(Math.floor(logs.reduce((a, b) => Math.min(a, b), 0)), high - 1);
  const y = (size) => (size === 0 ? bottom : Math.max(top - 10, top + ((bottom - 18 - top) * (high - Math.log10(size))) / (high - low)));
  const step = Math.ceil((high - low) / 6), ticks = Array.from({ length: Math.floor((high - low) / step) + 1 }, (_, nth) => 10 ** (high - nth * step));
  const grid = [...ticks, 0].map((size) => [element("path", { class: "axis", d: `M${left} ${y(size)}H${width}` }), label(left - 6, y(size) + 4, "end", size ? size.toExponential(0) : "0")]);
  // A module with others inside it ends long after it got its input.
  const leaves = new Set(parts.filter(({ module }, nth) => (parts[nth + 1]?.module.depth ?? 0) <= module.depth));
  const line = points.filter(({ entry, inherited }) => inherited !== null && leaves.has(entry)).map(({ x, inherited }) => `${x} ${y(inherited)}`);
  const marks = points.filter(({ entry, own }) => own > 0 || fails(entry)).map(({ entry, x, own }) => {
    const mark = element("g", {}, element("title", {}, `${entry.id}: ${verdictOf(entry)}, own difference ${short(own ?? "unknown")}`),
      fails(entry) ? cross(x, y(own ?? 0), 5) : element("circle", { class: "inside", cx: x, cy: y(own), r: 3 }));
    if (entry.details) mark.addEventListener("click", () => { showDetails(entry); byId("detail").scrollIntoView(); });
    return mark;
  });
  // Each numbered layer is named where it begins, as far as there is room.
  let free = 0, last = null;
  const layers = points.map(({ entry, x }) => {
    const name = entry.module.path.match(/[^.]*\.?\d+(?=\.|$)/)?.[0], isNew = name && name !== last;
    last = name ?? last;
    if (!isNew || x < free || x + 6 * name.length > width) return null;
    free = x + 7 * name.length + 12;
    return [element("path", { class: "axis", d: `M${x} ${bottom}v16` }), label(x + 3, bottom + 18, "start", name)];
  });
  const caption = "Difference from the original as a share of the norm, in the order of execution. The dashed line is what a module " +
    "inherits in its input. A dot is what it adds on the same input, and × one that does not pass.";
  const svg = element("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": caption }, grid, layers,
    line.length > 0 && element("path", { class: "budget", d: `M${line.join("L")}` }), marks);
  return element("figure", { class: "wide" }, element("div", { class: "scroll" }, svg), element("figcaption", {}, caption));
}

// A module's calls nest by depth. An operator hangs below the path of its module.
function moduleTree() {
  const root = { children: [] }, open = [root], groups = new Map();
  const group = (path) => {
    if (!groups.has(path)) {
      groups.set(path, { path, children: [] });
      (path ? group(path.split(".").slice(0, -1).join(".")) : root).children.push(groups.get(path));
    }
    return groups.get(path);
  };
  for (const entry of parts) {
    const node = { entry, path: entry.module.path, children: [] };
    open.length = Math.min(open.length, entry.module.depth + 1);
    (entry.module.op ? group(node.path) : open.at(-1)).children.push(node);
    open.push(node);
  }
  return root.children;
}

const verdictsIn = (node) => [...new Set([...(node.entry ? [verdictOf(node.entry)] : []), ...node.children.flatMap(verdictsIn)])];

function branch(node, outer) {
  const { entry, path, children } = node, module = entry?.module ?? {};
  const name = module.op ?? ((outer && path.startsWith(`${outer}.`) ? path.slice(outer.length + 1) : path) || "the model");
  const inside = worstOf(children.flatMap(verdictsIn)), hasFault = children.length > 0 && !["sound", "rounded"].includes(inside);
  const figure = (size) => element("span", { class: "figure" }, size === undefined ? "" : short(size));
  // A module whose own code passes gets no tick while something inside it does not.
  const verdict = hasFault && !(entry && fails(entry)) ? element("span", { class: `tag ${inside}` }, `${inside} inside`) : entry && tag(verdictOf(entry));
  const line = element("span", { class: "line" },
    element("span", { class: "name" }, entry ? caseLink(entry, name) : name, " ",
      element("small", {}, [!module.op && module.class, module.phase !== "forward" && module.phase].filter(Boolean).join(", "))),
    element("span", { class: "verdict" }, verdict), hasSizes && [figure(module.inherited), figure(module.own)]);
  if (children.length === 0) return element("div", { class: "leaf" }, line);
  const fold = element("details", hasFault || outer === null ? { open: "" } : {}, element("summary", {}, line));
  fold.append(...children.map((child) => branch(child, path)));
  return fold;
}

const hasSizes = parts.some((entry) => entry.module.own !== undefined);
if (parts.length > 0) {
  const titles = [["name", "Module"], ["verdict", "Verdict"], ...(hasSizes ? [["figure", "Inherited"], ["figure", "Own"]] : [])];
  byId("model").append(element("div", {}, element("h2", {}, "The model"), list(parts.flatMap((entry) => entry.module.notes ?? [])), layerChart(),
    element("div", { class: "scroll" }, element("div", { class: "tree" },
      element("div", { class: "leaf muted" }, element("span", { class: "line" }, titles.map(([kind, title]) => element("span", { class: kind }, title)))),
      moduleTree().map((node) => branch(node, null))))));
  // The tree takes the place of the table, and the first fault is the one to read.
  byId("cases").hidden = true;
  const lead = cases.find((entry) => entry.id === head.first);
  if (lead?.details) showDetails(lead);
  else byId("detail").replaceChildren();
}
