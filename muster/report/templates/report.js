// Sorts the rankings and draws the charts. Names come from users, so they are only ever set as text.
"use strict";

const COLOURS = ["#2a74c9", "#e07b18", "#1f9d6b", "#c9418a", "#8460cf", "#a08a12", "#1ba3b8", "#d04a3a"];
const GREY = "#8b95a1";
const WIDTH = 380, HEIGHT = 250, LEFT = 54, RIGHT = 366, TOP = 10, BOTTOM = 210;

const colourOf = (index) => COLOURS[index] ?? GREY;
const formatNumber = (value) => {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(5));
  return size && (size < 1e-4 || size >= 1e6) ? rounded.toExponential() : String(rounded);
};

function add(parent, tag, attributes = {}, text = "") {
  const space = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const node = document.createElementNS(space, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

// An axis is {at: value -> fraction of its length, ticks: [value], label: value -> text}.
function linearAxis(values, integers = false) {
  let low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  const margin = (high - low) * 0.05 || Math.abs(high) * 0.1 || 1;
  [low, high] = [low - margin, high + margin];
  const rough = Math.max((high - low) / 6, integers ? 1 : 0), unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
  const ticks = Array.from({ length: 8 }, (_, n) => (Math.ceil(low / gap) + n) * gap);
  return { at: (v) => (v - low) / (high - low), ticks: ticks.filter((v) => v <= high), label: formatNumber };
}

function logAxis(values) {
  const powers = linearAxis(values.map(Math.log10), true);
  const at = (value) => powers.at(Math.log10(value));
  const ticks = powers.ticks.length > 1 ? powers.ticks.map((p) => 10 ** p) : linearAxis(values).ticks;
  return { at, ticks: ticks.filter((v) => v > 0 && at(v) >= 0 && at(v) <= 1), label: formatNumber };
}

function settingAxis(values) {
  if (values.every((value) => typeof value === "number")) {
    const sorted = [...values].sort((a, b) => a - b);
    const wide = sorted[0] > 0 && sorted.at(-1) / sorted[0] >= 10;
    return wide ? logAxis(values) : linearAxis(values, values.every(Number.isInteger));
  }
  const names = [...new Set(values.map(String))].sort(byText);
  const room = Math.max(3, Math.floor(46 / names.length));
  return {
    at: (value) => (names.indexOf(String(value)) + 0.5) / names.length,
    ticks: names.filter((_, n) => n % Math.ceil(names.length / 12) === 0),
    label: (name) => (name.length > room ? "…" + name.slice(1 - room) : name),
  };
}

function byText(a, b) {
  return a.localeCompare(b, "en", { numeric: true });
}

// Draws the axes, and returns the SVG element with a function from data to pixels.
function drawAxes(figure, x, y, xName, description) {
  const svg = add(figure, "svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": description });
  const across = (value) => +(LEFT + x.at(value) * (RIGHT - LEFT)).toFixed(1);
  const up = (value) => +(BOTTOM - y.at(value) * (BOTTOM - TOP)).toFixed(1);
  for (const tick of y.ticks) {
    add(svg, "line", { x1: LEFT, x2: RIGHT, y1: up(tick), y2: up(tick) });
    add(svg, "text", { x: LEFT - 6, y: up(tick) + 4, "text-anchor": "end" }, y.label(tick));
  }
  for (const tick of x.ticks) {
    add(svg, "line", { x1: across(tick), x2: across(tick), y1: TOP, y2: BOTTOM });
    add(svg, "text", { x: across(tick), y: BOTTOM + 16, "text-anchor": "middle" }, x.label(tick));
  }
  add(svg, "text", { x: (LEFT + RIGHT) / 2, y: HEIGHT - 5, "text-anchor": "middle" }, xName);
  return [svg, (a, b) => [across(a), up(b)]];
}

function drawCurves(figure, name, runs, logarithmic) {
  figure.querySelector("svg, p")?.remove();
  const lines = runs
    .map((run) => [run, (run.curves[name] ?? []).filter(([, value]) => !logarithmic || value > 0)])
    .filter(([, points]) => points.length);
  if (!lines.length) return add(figure, "p", { class: "note" }, "Nothing to draw for the ticked runs.");
  const all = lines.flatMap(([, points]) => points);
  // A group's points have a third number, the half width of its band.
  const below = ([, value, spread = 0]) => (logarithmic && spread >= value ? value : value - spread);
  const above = ([, value, spread = 0]) => value + spread;
  const y = (logarithmic ? logAxis : linearAxis)([...all.map(below), ...all.map(above)]);
  const [svg, toPixels] = drawAxes(figure, linearAxis(all.map(([step]) => step), true), y, "step", `${name} by step`);
  for (const [run, points] of lines.reverse()) { // The first run is drawn last, on top.
    const group = add(svg, "g", { "data-run": run.index, stroke: run.colour, fill: run.colour });
    add(group, "title", {}, run.name);
    if (points.some(([, , spread]) => spread)) {
      const edge = (side) => points.map((point) => toPixels(point[0], side(point)));
      add(group, "polygon", { points: [...edge(above), ...edge(below).reverse()].join(" ") });
    }
    add(group, "polyline", { points: points.map((point) => toPixels(...point)).join(" ") });
    for (const point of points.length <= 20 ? points : []) {
      const [cx, cy] = toPixels(...point);
      add(add(group, "circle", { cx, cy, r: 2 }), "title", {}, `${run.name}: ${formatNumber(point[1])} at step ${point[0]}`);
    }
  }
}

function drawScatter(parent, { x, y, points }, runs) {
  const figure = add(parent, "figure");
  add(figure, "figcaption", {}, `${y} against ${x}`);
  const axes = [settingAxis(points.map((point) => point[1])), linearAxis(points.map((point) => point[2]))];
  const [svg, toPixels] = drawAxes(figure, ...axes, x, `${y} against ${x}`);
  for (const [index, value, score] of [...points].reverse()) {
    const run = runs[index], [cx, cy] = toPixels(value, score);
    const fill = run.status === "completed" ? run.colour : "transparent";
    const dot = add(svg, "circle", { cx, cy, r: 4.5, fill, stroke: run.colour, "data-run": index });
    add(dot, "title", {}, `${run.name} (${run.status}): ${x}=${value}, ${y} ${formatNumber(score)}`);
  }
}

function setUpCurves(section, metric, runs) {
  const parent = section.querySelector(".curves");
  if (!parent) return;
  const drawable = runs.filter((run) => Object.keys(run.curves).length);
  const names = [...new Set(drawable.flatMap((run) => Object.keys(run.curves)))];
  const wanted = [`validation/${metric}`, "train/loss", "validation/loss", "train/learning_rate", ...names];
  const charts = [...new Set(wanted)].filter((name) => names.includes(name)).slice(0, 3).map((first) => {
    const figure = add(parent, "figure");
    const choice = add(add(figure, "figcaption"), "select", { "aria-label": "The metric to plot" });
    for (const name of names) add(choice, "option", { value: name }, name);
    choice.value = first;
    return [figure, choice];
  });
  drawable.forEach((run, position) => {
    const cell = section.querySelector(`tr[data-run="${run.index}"]`).cells[1];
    run.box = add(cell, "input", { type: "checkbox", "aria-label": `Draw ${run.name}` });
    run.box.checked = position < COLOURS.length;
    run.box.style.accentColor = run.colour;
    cell.prepend(run.box);
  });
  const draw = () => {
    const ticked = drawable.filter((run) => run.box.checked), legend = section.querySelector(".legend");
    for (const [figure, choice] of charts) drawCurves(figure, choice.value, ticked, section.querySelector(".log").checked);
    legend.replaceChildren();
    for (const run of ticked) add(legend, "span", { "data-run": run.index }, run.name).style.borderColor = run.colour;
  };
  section.addEventListener("change", draw);
  draw();
}

// Numbers go before text, and empty cells stay last in both directions.
function makeSortable(table) {
  const headers = [...table.tHead.rows[0].cells], body = table.tBodies[0];
  headers.forEach((header, column) => header.addEventListener("click", () => {
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const keyed = [...body.rows].map((row) => {
      const cell = row.cells[column], text = cell.textContent;
      return { row, text, kind: "number" in cell.dataset ? 0 : text ? 1 : 2, number: Number(cell.dataset.number) };
    });
    keyed.sort((a, b) => a.kind - b.kind || sign * (a.kind ? byText(a.text, b.text) : a.number - b.number));
    body.append(...keyed.map(({ row }) => row));
  }));
}

// Hovering over a run highlights it in every chart.
function linkRuns(section) {
  section.addEventListener("mouseover", (event) => {
    const index = event.target.closest("[data-run]")?.dataset.run;
    for (const mark of section.querySelectorAll("svg [data-run]")) {
      mark.classList.toggle("dimmed", index !== undefined && mark.dataset.run !== index);
    }
  });
}

for (const section of document.querySelectorAll("section")) {
  const data = JSON.parse(section.querySelector('script[type="application/json"]').textContent);
  const runs = data.runs.map((run, index) => ({ ...run, index, colour: colourOf(index) }));
  makeSortable(section.querySelector(".ranking"));
  setUpCurves(section, data.metric, runs);
  for (const chart of data.scatters) drawScatter(section.querySelector(".scatters"), chart, runs);
  linkRuns(section);
}
