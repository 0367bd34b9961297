"use strict";

// Children are appended as nodes or as text, never parsed, so nothing in the data can be markup.
function element(name, attributes, ...children) {
  const isSvg = ["svg", "rect", "path", "circle", "text", "g", "title"].includes(name);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", name) : document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function short(value) {
  if (typeof value !== "number") return String(value);
  const size = Math.abs(value);
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

const WIDTH = 330, HEIGHT = 140, LEFT = 48, BOTTOM = 120, TOP = 10;

function figure(caption, ...marks) {
  const svg = element("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": caption }, marks);
  return element("figure", {}, svg, element("figcaption", {}, caption));
}

const label = (x, y, anchor, text) => element("text", { x, y, "text-anchor": anchor }, text);
const axes = () => element("path", { class: "axis", d: `M${LEFT} ${TOP}V${BOTTOM}H${WIDTH}` });
const cross = (x, y, r) => element("path", { class: "outside", d: `M${x - r} ${y - r}l${2 * r} ${2 * r}m0 ${-2 * r}l${-2 * r} ${2 * r}` });

function histogram(counts) {
  const total = counts.reduce((a, b) => a + b, 0), most = Math.max(...counts, 1), step = (WIDTH - LEFT) / counts.length;
  const bars = counts.map((count, bin) => {
    const height = count && Math.max(1.5, ((BOTTOM - TOP) * count) / most), x = LEFT + bin * step;
    const name = bin === 0 ? "½" : bin === counts.length - 1 ? "more" : 2 ** (bin - 1);
    const isNamed = bin === 0 || bin === counts.length - 1 || (bin % 2 === 0 && bin < counts.length - 2);
    return [element("rect", { class: "bar", x: x + 1, y: BOTTOM - height, width: step - 2, height }), isNamed && label(x + step / 2 - (name === "more" ? 4 : 0), BOTTOM + 14, "middle", name)];
  });
  const caption = "Share of elements by error, in units of the last place. Up to ½ is the final rounding.";
  return figure(caption, axes(), bars, label(LEFT - 4, TOP + 8, "end", `${Math.round((100 * most) / Math.max(total, 1))}%`));
}

function errorBySize(bands) {
  const scale = (values, from, to) => {
    const logs = values.filter((value) => value > 0).map(Math.log2), low = Math.min(...logs), high = Math.max(...logs);
    const at = (value) => from + ((to - from) * (Math.max(Math.log2(value), low) - low)) / (high - low || 1);
    return { at, low: 2 ** low, high: 2 ** high };
  };
  const errors = bands.flatMap((band) => band.slice(1));
  if (!errors.some((error) => error > 0)) return null;
  const x = scale(bands.map((band) => band[0]), LEFT + 8, WIDTH - 8), y = scale(errors, BOTTOM - 6, TOP);
  const budget = element("path", { class: "budget", d: "M" + bands.map(([size, , allowed]) => `${x.at(size)} ${y.at(allowed)}`).join("L") });
  const points = bands.map(([size, error, allowed]) =>
    error > allowed ? cross(x.at(size), y.at(error), 3.5) : element("circle", { class: "inside", cx: x.at(size), cy: y.at(error), r: 2.5 }));
  return figure("Worst error by size of the true value. The dashed line is the budget; × is beyond it.", axes(), budget, points,
    label(LEFT - 4, TOP + 8, "end", short(y.high)), label(LEFT - 4, BOTTOM, "end", short(y.low)),
    label(LEFT, BOTTOM + 14, "start", short(x.low)), label(WIDTH, BOTTOM + 14, "end", short(x.high)));
}

function errorMap(rows, split) {
  const width = (WIDTH - 2) / rows[0].length, height = (BOTTOM + 10 - TOP) / rows.length;
  const cells = rows.map((row, r) => [...row].map((digit, c) => {
    const x = 1 + c * width, y = TOP + r * height;
    if (digit >= 5) return cross(x + width / 2, y + height / 2, Math.min(width, height, 14) / 2 - 1);
    return element("rect", { class: "inside", x, y, width: width - 1, height: height - 1, opacity: 0.08 + 0.17 * digit });
  }));
  const layout = split === 0 ? "left to right" : split === 1 ? "axis 0 down, the rest across" : `axes 0 to ${split - 1} down, the rest across`;
  return figure(`Where the errors lie in the output (${layout}). Stronger is nearer the budget; × is beyond it.`, cells);
}

function charts(picture) {
  return element("div", { class: "charts" }, histogram(picture.ulp_histogram), errorBySize(picture.bands), errorMap(picture.map, picture.map_split));
}
