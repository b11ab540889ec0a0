// What the panels share: the data, the selection, and ways to make elements.
// Names from the model are only ever added as text nodes.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const colourOf = new Map(report.colours);
const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(byId("graph").namespaceURI, tag), attributes, children);
const swatch = (device) => html("i", { class: "swatch", style: `background: ${colourOf.get(device)}` });

function inUnits(value, units) {
  const [scale, unit] = units.find(([size]) => value >= size * 0.9995) ?? units.at(-1);
  return `${Number((value / scale).toPrecision(3))} ${unit}`;
}
const formatSeconds = (seconds) => inUnits(seconds, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"]]);
const formatBytes = (bytes) => inUnits(bytes, [[1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);

const selection = { workload: null, listeners: [] };

function select(workload) {
  selection.workload = workload;
  for (const node of document.querySelectorAll(".selected")) node.classList.remove("selected");
  for (const node of document.querySelectorAll(`[data-workload="${workload}"]`)) {
    node.classList.add("selected");
    reveal(node);
  }
  explain(workload);
  for (const listener of selection.listeners) listener();
}

// Scrolls the node's own panel, and leaves the page where it is.
function reveal(node) {
  const scroller = node.closest(".scroller");
  if (!scroller) return;
  const inner = node.getBoundingClientRect(), outer = scroller.getBoundingClientRect();
  if (inner.top < outer.top + 24 || inner.bottom > outer.bottom) {
    scroller.scrollTop += inner.top - outer.top - outer.height / 2;
  }
  if (inner.left < outer.left || inner.right > outer.right + 1) {
    scroller.scrollLeft += inner.left - outer.left - (outer.width - inner.width) / 2;
  }
}

function explain(number) {
  const workload = report.workloads[number];
  const fused = workload.sources.filter((source) => source !== workload.name);
  const facts = [
    `Result (${workload.shape.map((extent) => extent ?? "?").join(", ")}).`,
    report.critical.includes(number) ? "On the critical path." : "",
    fused.length ? `It does the work of ${fused.join(", ")}.` : "",
  ];
  byId("selection").replaceChildren(
    swatch(workload.device),
    html("b", {}, workload.name),
    ` runs on ${workload.device}: ${workload.reason}.`,
    html("p", {}, facts.join(" ")),
  );
}

document.addEventListener("click", (event) => {
  const node = event.target.closest("[data-workload]");
  if (node) select(Number(node.dataset.workload));
});

document.title = `${report.title} · flowengine report`;
byId("title").append(report.title);
byId("sentences").append(...report.sentences.map((sentence) => html("li", {}, sentence)));
byId("figures").append(
  ...report.figures.map(([value, what]) => html("div", {}, html("b", {}, value), html("small", {}, what))),
);
