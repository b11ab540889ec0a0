// What the panels share: the data, what is chosen, and ways to make elements and figures.
// Names and tags are only ever added as text nodes.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// `group`, `subject`, `model` and `workload` are positions in the data, or null. `layout` counts changes of width or theme.
const state = { group: null, subject: null, model: null, workload: null, query: "", layout: 0 };
const watchers = [], clearers = [];
const watch = (keys, listener) => watchers.push({ keys, listener });

function update(changes) {
  const changed = Object.keys(changes).filter((key) => state[key] !== changes[key]);
  Object.assign(state, changes);
  for (const { keys, listener } of watchers) if (keys.some((key) => changed.includes(key))) listener();
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) if (child) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(byId("graph").namespaceURI, tag), attributes, children);
const swatch = (colour) => html("i", { class: "swatch", style: `background: ${colour}` });

function replace(node, children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

function link(text, action) {
  const button = html("button", { class: "link" }, text);
  button.addEventListener("click", action);
  return button;
}

const deviceColours = new Map(report.colours);
const colourOf = (device) => deviceColours.get(device) ?? "#e8ecf1";

// The theme's colours, as a canvas needs them.
function theme(...names) {
  const probe = document.body.appendChild(html("i", { hidden: "" }));
  const colours = names.map((name) => {
    probe.style.color = `var(--${name})`;
    return [name, getComputedStyle(probe).color];
  });
  probe.remove();
  return Object.fromEntries(colours);
}

function clearedCanvas(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
}

function inUnits(value, units) {
  const [scale, unit] = units.find(([size]) => Math.abs(value) >= size * 0.9995) ?? units.at(-1);
  return `${Number((value / scale).toPrecision(3))} ${unit}`;
}
const formatSeconds = (seconds) => inUnits(seconds, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"]]);
const formatMicros = (micros) => formatSeconds(micros / 1e6);
const formatBytes = (bytes) => inUnits(bytes, [[1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);
const formatShape = (shape) => `(${shape.map((extent) => extent ?? "?").join(", ")})`;
const formatCount = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${Number((100 * share).toFixed(share < 0.1 || share > 0.99 ? 1 : 0))}%`;
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const maximum = (values, least = 0) => values.reduce((a, b) => Math.max(a, b), least);

// Round numbers from `from` to `to`, at most about `count` of them.
function ticks(from, to, count) {
  const rough = (to - from) / Math.max(count, 1), power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(power * [1, 2, 5, 10].find((factor) => power * factor >= rough), 1), found = [];
  for (let tick = Math.ceil(from / step); tick * step <= to; tick++) found.push(tick * step);
  return found;
}
const formatMoment = (micros, last) => (last >= 1e6 ? `${micros / 1e6} s` : `${micros / 1e3} ms`);

// The first of `count` positions for which `isReached` holds. It must hold for all later ones.
function firstWhere(count, isReached) {
  let low = 0;
  while (low < count) {
    const middle = (low + count) >> 1;
    if (isReached(middle)) count = middle;
    else low = middle + 1;
  }
  return low;
}

// `actions` are by the keys' names, such as "ArrowUp" or "Shift+ArrowUp".
function onKeys(node, actions) {
  node.addEventListener("keydown", (event) => {
    const action = (event.shiftKey && actions[`Shift+${event.key}`]) || actions[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
}

// Makes a list one stop for Tab. Its entries have a tabindex, and are chosen by a click, an arrow or Enter.
function asList(list, choose) {
  const entries = () => [...list.querySelectorAll(":scope > [tabindex]")];
  const go = (entry) => {
    if (!entry) return;
    entry.focus({ preventScroll: true });
    choose(entry);
    reveal(entry);
  };
  const step = (count) => () => {
    const all = entries();
    go(all[clamp(all.indexOf(document.activeElement) + count, 0, all.length - 1)]);
  };
  onKeys(list, {
    ArrowDown: step(1), ArrowUp: step(-1), PageDown: step(10), PageUp: step(-10),
    Home: step(-Infinity), End: step(Infinity), Enter: step(0), " ": step(0),
  });
  list.addEventListener("click", (event) => go(event.target.closest("[tabindex]")));
}

function setTabStop(list, entry) {
  for (const each of list.querySelectorAll(":scope > [tabindex='0']")) each.tabIndex = -1;
  (entry?.parentNode === list ? entry : list.querySelector(":scope > [tabindex]"))?.setAttribute("tabindex", 0);
}

// Scrolls the node's own panel, and leaves the page where it is.
function reveal(node) {
  const scroller = node.closest(".scroller");
  if (!scroller) return;
  const inner = node.getBoundingClientRect(), outer = scroller.getBoundingClientRect();
  if (inner.top < outer.top + 24 || inner.bottom > outer.bottom - 16) {
    scroller.scrollTop += inner.top - outer.top - outer.height / 2;
  }
  if (node instanceof SVGElement && (inner.left < outer.left || inner.right > outer.right)) {
    scroller.scrollLeft += inner.left - outer.left - (outer.width - inner.width) / 2;
  }
}
