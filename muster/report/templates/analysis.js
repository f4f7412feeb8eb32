"use strict";
// Every text from the data is set as a text node, so a class or a file name is never markup.
const data = JSON.parse(document.getElementById("data").textContent);
const NONE = -1;
const MAX_MATRIX = 30;
const MAX_CURVES = 8;
const PAGE = 24;
const COLOURS = ["#2a74c9", "#e0701a", "#2f9e5b", "#c9384a", "#8a5cc7", "#8c6239", "#d457a6", "#1b9aaa"];
const findsObjects = ["boxes", "masks"].includes(data.kind);
const slider = document.getElementById("threshold");
const state = { step: data.start ?? 0, choice: { view: "worst" }, limit: PAGE };

const byId = (id) => document.getElementById(id);
const nameOf = (label) => (label === NONE ? (findsObjects ? "background" : "none") : data.classes[label]);
const format = (value) => (Number.isFinite(value) ? value.toFixed(3) : "–");
const sum = (values) => values.reduce((a, b) => a + b, 0);
const isActive = ([, , first, last]) => first <= state.step && state.step <= last;
const isWrong = ([truth, predicted]) => truth !== predicted;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.onclick = value;
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child != null));
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function countCells() {
  const cells = new Map();
  const totals = data.classes.map((_, label) => ({ label, hits: 0, support: 0, predicted: 0 }));
  for (const [truth, predicted, , , count] of data.cells.filter(isActive)) {
    cells.set(`${truth},${predicted}`, (cells.get(`${truth},${predicted}`) ?? 0) + count);
    if (truth !== NONE) totals[truth].support += count;
    if (predicted !== NONE) totals[predicted].predicted += count;
    if (truth === predicted) totals[truth].hits += count;
  }
  return { cells, totals };
}

const f1 = (x) => (2 * x.hits) / (x.support + x.predicted);

function choose(choice) {
  Object.assign(state, { choice, limit: PAGE });
  draw();
  byId("examples-title").scrollIntoView({ block: "start" });
}

function drawClasses(totals) {
  const header = ["class", data.kind === "pixels" ? "pixels" : "labelled", "precision", "recall", "F1", findsObjects ? "AP50" : "AP"];
  const rows = order.map((label) => {
    const x = totals[label];
    const onclick = () => choose({ view: "class", label });
    const button = html("button", { onclick, title: nameOf(label), "aria-pressed": state.choice.label === label }, nameOf(label));
    const rates = [x.hits / x.predicted, x.hits / x.support, f1(x), data.curves[label]?.ap];
    const cells = [x.support.toLocaleString("en"), ...rates.map(format)];
    return html("tr", {}, html("th", { scope: "row" }, button), cells.map((text) => html("td", {}, text)));
  });
  byId("classes").replaceChildren(html("thead", {}, html("tr", {}, header.map((text) => html("th", {}, text)))), html("tbody", {}, rows));
}

function drawMatrix(cells, totals) {
  const columns = data.kind === "pixels" ? matrixLabels : [...matrixLabels, NONE];
  const rows = findsObjects || data.kind === "multi_label" ? columns : matrixLabels;
  const alarms = sum(totals.map((x) => cells.get(`${NONE},${x.label}`) ?? 0));
  const title = (label, scope) => html("th", { scope, title: nameOf(label) }, html("span", {}, nameOf(label)));
  const cell = (truth, predicted) => {
    const count = cells.get(`${truth},${predicted}`) ?? 0;
    const share = count / (truth === NONE ? alarms : totals[truth].support);
    const button = html("button", {
      onclick: () => choose({ view: "cell", truth, predicted }),
      disabled: count ? undefined : "",
      style: count ? `background: rgb(${truth === predicted ? "42 116 201" : "224 80 40"} / ${0.08 + 0.55 * Math.sqrt(share)})` : undefined,
      "aria-label": `${nameOf(truth)} as ${nameOf(predicted)}: ${count}`,
      "aria-pressed": state.choice.truth === truth && state.choice.predicted === predicted,
    }, count ? (count < 1e4 ? `${count}` : compact.format(count)) : "");
    return html("td", {}, button);
  };
  byId("matrix").replaceChildren(
    html("thead", {}, html("tr", {}, html("td", {}), columns.map((label) => title(label, "col")))),
    html("tbody", {}, rows.map((truth) => html("tr", {}, title(truth, "row"), columns.map((predicted) => cell(truth, predicted))))),
  );
}

function chart(title, xLabel, yLabel, [x0, x1], [y0, y1], drawMarks, legend) {
  const x = (value) => 52 + (296 * (value - x0)) / (x1 - x0 || 1);
  const y = (value) => 224 - (214 * (value - y0)) / (y1 - y0 || 1);
  const grid = [0, 0.25, 0.5, 0.75, 1].flatMap((part) => {
    const [across, up] = [x0 + part * (x1 - x0), y0 + part * (y1 - y0)];
    return [
      svg("line", { x1: x(x0), x2: x(x1), y1: y(up), y2: y(up) }),
      svg("text", { x: 46, y: y(up) + 4, "text-anchor": "end" }, compact.format(up)),
      svg("text", { x: x(across), y: 240, "text-anchor": "middle" }, compact.format(across)),
    ];
  });
  const marks = {
    line: (points, stroke, dashes) =>
      svg("polyline", { points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" "), stroke, "stroke-dasharray": dashes }),
    dot: ([a, b], colour, r = 4) => svg("circle", { cx: x(a), cy: y(b), r, fill: colour, "fill-opacity": r < 3 ? 0.5 : 1 }),
  };
  const axes = [
    svg("text", { x: 200, y: 256, "text-anchor": "middle" }, xLabel),
    svg("text", { transform: "translate(10 117) rotate(-90)", "text-anchor": "middle" }, yLabel),
  ];
  const picture = svg("svg", { viewBox: "0 0 360 262", role: "img", "aria-label": title }, grid, axes, drawMarks(marks));
  return html("figure", {}, html("figcaption", {}, title), picture, legend);
}

function drawCurves() {
  const chosen = state.choice.label ?? state.choice.truth;
  const labels = order.filter((label) => data.curves[label]).slice(0, MAX_CURVES);
  if (data.curves[chosen] && !labels.includes(chosen)) labels.splice(-1, 1, chosen);
  const curves = (marks) =>
    labels.map((label, index) => {
      const { points } = data.curves[label];
      const reached = slider && points.findLast(([, , score]) => score >= state.step / 100);
      const dimmed = data.curves[chosen] && label !== chosen ? "dimmed" : undefined;
      return svg("g", { class: dimmed }, marks.line(points, COLOURS[index]), reached ? marks.dot(reached, COLOURS[index]) : null);
    });
  const legend = html("p", { class: "legend" }, labels.map((label, index) => html("span", { style: `border-color: ${COLOURS[index]}` }, nameOf(label))));
  const title = `Precision and recall${order.length > MAX_CURVES ? ", of the weakest classes" : ""}`;
  const charts = labels.length ? [chart(title, "recall", "precision", [0, 1], [0, 1], curves, legend)] : [];
  if (data.calibration) {
    const { bins, error } = data.calibration;
    const points = bins.map((bin) => [bin.confidence, bin.accuracy]);
    const most = Math.max(...bins.map((bin) => bin.predictions));
    const reliability = (marks) => [
      marks.line([[0, 0], [1, 1]], "grey", "4 4"),
      marks.line(points, COLOURS[0]),
      ...points.map((point, index) => marks.dot(point, COLOURS[0], 3 + 5 * Math.sqrt(bins[index].predictions / most))),
    ];
    charts.push(chart(`Calibration: the expected error is ${format(error)}`, "score", "share that is right", [0, 1], [0, 1], reliability));
  }
  byId("charts").replaceChildren(...charts);
}

function drawResiduals() {
  const extent = (values) => [Math.min(...values), Math.max(...values)];
  for (const { name, points } of data.scatters) {
    const range = extent(points.flat());
    const residuals = points.map(([label, predicted]) => [predicted, predicted - label]);
    const across = extent(residuals.map(([predicted]) => predicted));
    const reach = Math.max(...residuals.map(([, residual]) => Math.abs(residual)));
    const scatter = (dots, guide) => (marks) => [marks.line(guide, "grey", "4 4"), ...dots.map((dot) => marks.dot(dot, COLOURS[0], 2.5))];
    byId("charts").append(
      chart(`${name}: predictions`, "label", "predicted", range, range, scatter(points, range.map((x) => [x, x]))),
      chart(`${name}: residuals`, "predicted", "predicted − label", across, [-reach, reach], scatter(residuals, across.map((x) => [x, 0]))),
    );
  }
}

function isChosen(outcome) {
  const { view, label, truth, predicted } = state.choice;
  if (view === "cell") return outcome[0] === truth && outcome[1] === predicted;
  return isWrong(outcome) && (view !== "class" || outcome[0] === label || outcome[1] === label);
}

function nameOutcome([truth, predicted]) {
  if (truth === predicted) return "hit";
  return truth === NONE ? "alarm" : predicted === NONE ? "miss" : "confused";
}

function describe(outcome) {
  const [truth, predicted, , , count, score] = outcome;
  if (data.kind === "pixels") return `${nameOf(truth)} as ${nameOf(predicted)}: ${compact.format(count)} pixels`;
  const made = `${nameOf(predicted)} ${score.toFixed(2)}`;
  if (data.kind === "single_label") return `label ${nameOf(truth)}, predicted ${predicted === NONE ? "none" : made}`;
  const alarm = findsObjects ? made : `wrongly ${made}`;
  return { hit: made, alarm, miss: `missed ${nameOf(truth)}`, confused: `${nameOf(truth)} as ${made}` }[nameOutcome(outcome)];
}

function drawBoxes([height, width], outcomes) {
  const size = width / 32;
  const boxes = outcomes.map((outcome) => {
    const [top, left, bottom, right] = outcome.slice(6);
    const isFocused = ["cell", "class"].includes(state.choice.view);
    const anchor = left > width / 2 ? { x: right, "text-anchor": "end" } : { x: left };
    return svg("g", { class: `${nameOutcome(outcome)}${isFocused && !isChosen(outcome) ? " dimmed" : ""}` },
      svg("title", {}, describe(outcome)),
      svg("rect", { x: left, y: top, width: right - left, height: bottom - top }),
      isChosen(outcome) ? svg("text", { ...anchor, y: Math.max(top - size / 4, size) }, describe(outcome)) : null);
  });
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", "font-size": size }, boxes);
}

function writeCaption({ example, active, chosen }) {
  if (example.note) return example.note;
  if (data.kind === "pixels") {
    const pixels = (outcomes) => sum(outcomes.map((outcome) => outcome[4]));
    const largest = chosen.sort((a, b) => b[4] - a[4]).slice(0, 2).map(describe);
    const share = `${((100 * pixels(active.filter(isWrong))) / pixels(active)).toFixed(1)}% wrong`;
    return [...(example.mapped ? ["Truth, prediction, errors in red"] : []), share, ...largest].join(". ");
  }
  if (!findsObjects) return active.map(describe).join("; ");
  const names = { hit: "hits", miss: "missed", alarm: "false alarms", confused: "wrong class" };
  const counts = Object.entries(names).map(([kind, name]) => [name, active.filter((x) => nameOutcome(x) === kind).length]);
  return counts.filter(([, count]) => count).map(([name, count]) => `${name}: ${count}`).join(", ");
}

function drawExample(entry) {
  const { name, image, size, text } = entry.example;
  const overlay = findsObjects && size ? drawBoxes(size, entry.active) : null;
  const wide = !findsObjects && size && size[1] > 3 * size[0] ? "wide" : undefined;
  return html("figure", { class: wide },
    image ? html("div", { class: "picture" }, html("img", { src: image, alt: name }), overlay) : null,
    text ? html("p", { class: "caption" }, text) : null,
    html("figcaption", {}, html("b", {}, name), writeCaption(entry)));
}

function drawExamples(cells) {
  const { view, label, truth, predicted } = state.choice;
  let entries = data.examples.map((example) => {
    const active = (example.outcomes ?? []).filter(isActive);
    const chosen = active.filter(isChosen);
    const weight = view === "mistakes" ? example.suspicion : example.outcomes ? sum(chosen.map((x) => x[4])) : 1;
    return { example, active, chosen, weight };
  });
  entries = entries.filter((entry) => entry.weight || view === "worst").sort((a, b) => b.weight - a.weight);
  const titles = {
    worst: () => "The worst come first",
    mistakes: () => "Likely label mistakes, of which label_mistakes.csv has all",
    class: () => `Errors of ${nameOf(label)}`,
    cell: () => `${nameOf(truth)} as ${nameOf(predicted)}, ${(cells.get(`${truth},${predicted}`) ?? 0).toLocaleString("en")} in all`,
  };
  const held = view === "worst" ? "" : `: ${entries.length} of the ${data.examples.length} examples on this page`;
  byId("selection").textContent = `${titles[view]()}${held}.`;
  byId("examples").replaceChildren(...entries.slice(0, state.limit).map(drawExample));
  byId("more").hidden = entries.length <= state.limit;
}

function draw() {
  if (!data.cells) return drawExamples();
  const { cells, totals } = countCells();
  if (slider) {
    const [hits, predicted, support] = ["hits", "predicted", "support"].map((key) => sum(totals.map((x) => x[key])));
    const rates = `precision ${format(hits / predicted)}, recall ${format(hits / support)}, F1 ${format(f1({ hits, predicted, support }))}`;
    byId("overall").textContent = `${(state.step / 100).toFixed(2)}: ${rates}`;
  }
  drawClasses(totals);
  drawMatrix(cells, totals);
  drawCurves();
  drawExamples(cells);
}

// The classes keep their first order, so that no row moves under the slider.
const seen = data.cells ? countCells().totals.filter((x) => x.support || x.predicted) : [];
const order = seen.toSorted((a, b) => !a.support - !b.support || f1(a) - f1(b) || data.curves[a.label]?.ap - data.curves[b.label]?.ap).map((x) => x.label);
const errors = (x) => x.support + x.predicted - 2 * x.hits;
const matrixLabels = seen.toSorted((a, b) => errors(b) - errors(a)).slice(0, MAX_MATRIX).map((x) => x.label).sort((a, b) => a - b);
if (data.cells) {
  const part = seen.length > MAX_MATRIX ? ` These are the ${MAX_MATRIX} classes with the most errors.` : "";
  byId("matrix-note").textContent = `Labels down, predictions across. Choose a cell to see its examples.${part}`;
} else {
  drawResiduals();
}
slider?.addEventListener("input", () => {
  state.step = slider.valueAsNumber;
  draw();
});
byId("show-worst").onclick = () => choose({ view: "worst" });
byId("show-mistakes").onclick = () => choose({ view: "mistakes" });
byId("more").onclick = () => {
  state.limit += PAGE;
  draw();
};
draw();
