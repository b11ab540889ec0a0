// The timeline. It is a canvas, since a trace may hold far more spans than a page could. Times are in µs.
(() => {
  const { lanes, labels, arrows } = report.timeline;
  if (!lanes.length) return byId("timeline-panel").remove();

  const LEFT = 210, TOP = 20, MAX_WAIT_LANES = 4, MAX_ARROWS = 300;
  const canvas = byId("timeline"), pen = canvas.getContext("2d");
  const total = lanes.reduce((most, lane) => Math.max(most, lane.ends.at(-1)), 1);
  let from = 0, to = total, height = TOP;

  const waitLanes = new Map();
  for (const lane of lanes) {
    if (lane.isWait) waitLanes.set(lane.device, (waitLanes.get(lane.device) ?? 0) + 1);
    const isHidden = lane.isWait && waitLanes.get(lane.device) > MAX_WAIT_LANES;
    Object.assign(lane, { top: height, height: isHidden ? 0 : lane.isWait ? 13 : 28 });
    height += lane.height && lane.height + 3;
  }
  const shown = lanes.filter((lane) => lane.height);

  const width = () => canvas.clientWidth - LEFT;
  const xAt = (time) => LEFT + ((time - from) / (to - from)) * width();
  const timeAt = (x) => from + ((x - LEFT) / width()) * (to - from);
  const colour = (number) => (number === null ? "#9aa5b1" : `hsl(${(number * 137.5 + 205) % 360} 58% 64%)`);

  // The first span of the lane that ends after `time`.
  function firstAfter(lane, time) {
    let low = 0, high = lane.ends.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (lane.ends[middle] < time) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  function drawAxis() {
    const rough = (to - from) / 8, power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
    const [scale, unit] = step >= 1e5 ? [1e6, "s"] : [1e3, "ms"];
    for (let tick = Math.ceil(from / step); tick * step <= to; tick++) {
      pen.fillStyle = "#e6eaee";
      pen.fillRect(xAt(tick * step), 4, 1, height);
      pen.fillStyle = "#66727f";
      pen.fillText(`${Number(((tick * step) / scale).toFixed(5))} ${unit}`, xAt(tick * step) + 4, 9);
    }
  }

  // Returns how many of the selected workload's spans are in view.
  function drawLane(lane, chosen) {
    const marks = [];
    let painted = -Infinity;
    for (let n = firstAfter(lane, from); n < lane.starts.length && lane.starts[n] <= to; n++) {
      const left = Math.max(xAt(lane.starts[n]), LEFT), right = xAt(lane.ends[n]);
      if (!lane.isWait && chosen[lane.labels[n]]) marks.push([left, right]);
      if (right < painted + 0.5) continue;
      pen.globalAlpha = lane.isWait ? 0.35 : 1;
      pen.fillStyle = colour(lane.requests[n]);
      const start = right - left < 4 && left - painted < 1 ? Math.max(Math.floor(left), LEFT) : left;
      pen.fillRect(start, lane.top, Math.max(right - start - (right - left > 4), 1), lane.height);
      painted = right;
      const room = Math.floor((Math.min(right, LEFT + width()) - left - 8) / 6.4);
      if (room >= 6 && !lane.isWait) {
        const name = labels[lane.labels[n]].name;
        pen.fillStyle = "#1d2733";
        pen.fillText(name.length > room ? `…${name.slice(1 - room)}` : name, left + 4, lane.top + lane.height / 2);
      }
    }
    Object.assign(pen, { globalAlpha: 1, strokeStyle: "#c2185b", lineWidth: 2 });
    for (const [left, right] of marks) pen.strokeRect(left, lane.top, Math.max(right - left, 1), lane.height);
    pen.fillStyle = lane.isWait ? "#66727f" : "#1d2733";
    pen.fillText(`${lane.device}  ${lane.title}`, 0, lane.top + lane.height / 2, LEFT - 10);
    return marks.length;
  }

  function drawArrows() {
    const visible = arrows.filter(([a, i, b, j]) => a !== b && lanes[a].ends[i] >= from && lanes[b].starts[j] <= to);
    Object.assign(pen, { strokeStyle: "#1d273399", fillStyle: "#1d2733", lineWidth: 1 });
    for (const [a, i, b, j] of visible.length <= MAX_ARROWS ? visible : []) {
      const down = lanes[a].top < lanes[b].top;
      const x = xAt(lanes[b].starts[j]), y = lanes[b].top + (down ? 0 : lanes[b].height);
      pen.beginPath();
      pen.moveTo(xAt(lanes[a].ends[i]), lanes[a].top + (down ? lanes[a].height : 0));
      pen.lineTo(x, y);
      pen.stroke();
      pen.fillRect(x - 2, y - 2, 4, 4);
    }
  }

  function draw() {
    canvas.style.height = `${height}px`;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    drawAxis();
    const chosen = labels.map((label) => label.workloads.includes(selection.workload));
    const marked = shown.reduce((count, lane) => count + drawLane(lane, chosen), 0);
    drawArrows();
    byId("window").textContent = [
      `Showing ${formatSeconds((to - from) / 1e6)} of ${formatSeconds(total / 1e6)}.`,
      marked ? `${marked} of these spans are the selected workload's.` : "",
      shown.length < lanes.length ? `${lanes.length - shown.length} further lanes of waiters are left out.` : "",
    ].join(" ");
  }

  function show(start, length) {
    length = Math.min(Math.max(length, 1), total);
    from = Math.min(Math.max(start, 0), total - length);
    to = from + length;
    draw();
  }
  const zoom = (factor, around = (from + to) / 2) => show(around - (around - from) * factor, (to - from) * factor);

  function spanAt({ offsetX, offsetY }) {
    const lane = shown.find((each) => offsetY >= each.top && offsetY <= each.top + each.height);
    if (!lane || offsetX < LEFT) return null;
    const n = firstAfter(lane, timeAt(offsetX));
    if (!(lane.starts[n] <= timeAt(offsetX + 2))) return null;
    return { label: labels[lane.labels[n]], request: lane.requests[n], length: lane.ends[n] - lane.starts[n] };
  }

  let grip = null;
  canvas.addEventListener("pointerdown", (event) => {
    grip = { x: event.offsetX, from, hasMoved: false };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (grip && (grip.hasMoved ||= Math.abs(event.offsetX - grip.x) > 3)) {
      return show(grip.from - ((event.offsetX - grip.x) / width()) * (to - from), to - from);
    }
    const span = spanAt(event), owner = span?.request == null ? "" : `, request ${span.request}`;
    canvas.title = span ? `${span.label.name}\n${formatSeconds(span.length / 1e6)}${owner}` : "";
  });
  canvas.addEventListener("pointerup", (event) => {
    const workloads = (!grip?.hasMoved && spanAt(event)?.label.workloads) || [];
    grip = null;
    if (workloads.length) select(workloads[0]);
  });
  canvas.addEventListener("wheel", (event) => {
    if (event.offsetX < LEFT) return;
    event.preventDefault();
    zoom(Math.exp(event.deltaY / 400), timeAt(event.offsetX));
  }, { passive: false });
  byId("zoom-in").addEventListener("click", () => zoom(0.5));
  byId("zoom-out").addEventListener("click", () => zoom(2));
  byId("zoom-all").addEventListener("click", () => show(0, total));
  addEventListener("resize", draw);
  selection.listeners.push(draw);
  draw();
})();
