// The timeline. It is a canvas, since a trace may hold far more spans than a page could. Times are in µs.
(() => {
  if (!lanes.length) return byId("timeline-panel").remove();

  const TOP = 20, MOST_ROWS = { wait: 4, user: 4, other: 16 }, MOST_ARROWS = 300, LETTER = 6.6;
  const { labels } = report.timeline, canvas = byId("timeline"), arrows = report.timeline.arrows.map(runningTotals);
  const begin = -maximum(lanes.map((lane) => -lane.starts[0]), -Infinity), end = maximum(lanes.map((lane) => lane.ends.at(-1)), begin + 1);
  const shortenTo = shortener(labels.map((label) => label.name));
  // Each length is worked out for all names at once, so only a few are used.
  const shorten = (name, room) => (name.length <= room ? name : room < 16 ? "" : shortenTo(name, [64, 32, 16].find((size) => size <= room)));
  let from = begin, to = end, left = 0, width = 0, pen = null, colours = null;
  let cursor = null; // the span that the keys or a click have reached, as a lane and a position

  // A queue has a row for each of its lanes. Beyond a limit, the rest of its lanes share the last row.
  const queues = [];
  for (const lane of lanes) {
    const place = lane.device === "host" ? lane.queue : lane.queue === "compute" ? lane.device : `${lane.device} ${lane.queue}`;
    const title = lane.kind === "user" ? "your code" : lane.kind === "wait" ? `waiting for ${place}` : `${lane.device} ${lane.queue}`;
    if (queues.at(-1)?.title !== title) queues.push({ title, isWait: lane.kind === "wait", rows: [] });
    const { rows } = queues.at(-1);
    if (rows.length < (MOST_ROWS[lane.kind] ?? MOST_ROWS.other)) rows.push({ lanes: [], height: { wait: 15, user: 18 }[lane.kind] ?? 24 });
    rows.at(-1).lanes.push(Object.assign(lane, { row: rows.at(-1) }));
  }
  const rows = queues.flatMap((queue) => queue.rows);

  // With several models the hue tells the model. With one, it tells the request.
  const models = [...modelNames.keys()].sort((a, b) => a - b), hue = (number) => (number * 137.5 + 205) % 360;
  function colour(lane, n) {
    const owner = lane.owners[n];
    if (lane.kind === "user") return "#cdb8f0";
    if (owner < 0) return "#aab4bf";
    return models.length > 1 ? `hsl(${modelHue(labels[lane.labels[n]].model)} 62% ${owner % 2 ? 64 : 73}%)` : `hsl(${hue(owner)} 58% 68%)`;
  }
  const modelHue = (model) => [205, 150, 45, 345, 95, 180, 20, 305][models.indexOf(model) % 8];
  fill(byId("timeline-legend"), {}, models.length > 1
    ? models.slice(0, 16).map((model) => html("span", {}, swatch(`hsl(${modelHue(model)} 62% 64%)`), modelNames.get(model)))
    : ["A colour for each request."]);
  byId("timeline-legend").append(" A bar is a workload, or a segment: a run of them on one device.");

  const xAt = (time) => left + ((time - from) / (to - from)) * width;
  const timeAt = (x) => from + ((x - left) / width) * (to - from);
  const extent = (lane, n) => [Math.max(xAt(lane.starts[n]), left - 4), Math.min(xAt(lane.ends[n]), left + width + 4)];
  const subjectOf = (lane, n) => (lane.kind === "user" ? items.get(lane.owners[n]) : requests.get(lane.owners[n])?.subject);

  // On a narrow page each queue's title is above its rows, and not beside them.
  function arrange() {
    left = canvas.clientWidth < 640 ? 0 : 160;
    width = canvas.clientWidth - left;
    let y = TOP;
    for (const queue of queues) {
      queue.top = y;
      y += left ? 0 : 16;
      for (const row of queue.rows) [row.top, y] = [y, y + row.height + 2];
      y += 4;
    }
    return y;
  }

  // The request's number comes first, then its tag, and then as much of the name as there is room for.
  function caption(lane, n, room) {
    const owner = lane.owners[n], { name } = labels[lane.labels[n]];
    const tag = (lane.kind === "user" ? items : requests).get(owner)?.tag;
    let text = lane.kind === "user" ? shorten(name, room) || name.slice(0, room - 1) + "…" : owner < 0 ? "" : `#${owner}`;
    if (text.length > room) return "";
    const rest = () => room - text.length - 1;
    if (tag && rest() >= Math.min(tag.length, 6)) text += ` ${tag.length > rest() ? `…${tag.slice(1 - rest())}` : tag}`;
    if (lane.kind === "user" || lane.kind === "wait") return text;
    return `${text} ${shorten(name, rest())}`.trim();
  }

  function drawSpan(lane, n, alpha) {
    const [start, stop] = extent(lane, n), { top, height } = lane.row, isWait = lane.kind === "wait";
    Object.assign(pen, { globalAlpha: alpha * (isWait ? 0.6 : 1), fillStyle: colour(lane, n) });
    const first = stop - start < 2 ? Math.floor(start) : start;
    pen.fillRect(first, top, stop - start < 2 ? Math.ceil(stop) - first || 1 : stop - start - (stop - start > 4), height);
    const x = Math.max(start, left) + 3, room = Math.floor((stop - x - 2) / LETTER);
    if (room < 2 || (lane.row.lanes.length > 1 && alpha < 1)) return;
    Object.assign(pen, { globalAlpha: 1, fillStyle: isWait || alpha < 0.9 ? colours.ink : colours["on-colour"] });
    pen.fillText(caption(lane, n, room), x, top + height / 2 + 0.5);
  }

  function outline(lane, n, strokeStyle) {
    const [start, stop] = extent(lane, n);
    Object.assign(pen, { globalAlpha: 1, strokeStyle, lineWidth: 2 }).strokeRect(start, lane.row.top, Math.max(stop - start, 1), lane.row.height);
  }

  // Returns how many of the selected workload's spans are in view.
  function drawLane(lane, isSelected, alpha) {
    const marked = [];
    let painted = -Infinity;
    for (let n = firstAfter(lane, from); lane.starts[n] <= to; n++) {
      if (isSelected[lane.labels[n]]) marked.push(n);
      if (xAt(lane.ends[n]) <= painted) continue;
      drawSpan(lane, n, alpha);
      painted = Math.ceil(xAt(lane.ends[n]));
    }
    let reached = -Infinity;
    for (const n of marked) if (xAt(lane.ends[n]) > reached + 1) [reached] = [xAt(lane.ends[n]), outline(lane, n, colours.chosen)];
    return marked.length;
  }

  // An arrow is drawn if any of it is in view. Of too many to tell apart, only the chosen subject's are.
  function drawArrows(subject) {
    let visible = [];
    for (let n = 0; n < arrows[0].length; n++) {
      const a = lanes[arrows[0][n]], i = arrows[1][n], b = lanes[arrows[2][n]], j = arrows[3][n];
      if (a.ends[i] <= to && b.starts[j] >= from && a.row !== b.row) visible.push([a, i, b, j]);
    }
    const count = visible.length;
    if (count > MOST_ARROWS) visible = visible.filter(([a, i]) => subject && subjectOf(a, i) === subject);
    Object.assign(pen, { globalAlpha: 0.8, strokeStyle: colours.ink, fillStyle: colours.ink, lineWidth: 1 });
    for (const [a, i, b, j] of visible) {
      const way = a.row.top < b.row.top ? 1 : -1, x = xAt(b.starts[j]), y = b.row.top + (way < 0) * b.row.height;
      pen.stroke(new Path2D(`M${xAt(a.ends[i])},${a.row.top + (way > 0) * a.row.height} L${x},${y - 4 * way}`));
      pen.fill(new Path2D(`M${x},${y + way} l-3,${-6 * way} h6 z`));
    }
    return count > MOST_ARROWS ? "Zoom in to see the dependencies." : count ? `${counted(count, "arrow")} for dependencies.` : "";
  }

  function draw() {
    const height = arrange(), subject = subjects[state.subject];
    [pen, colours] = [clearedCanvas(canvas, height), theme("ink", "faint", "line", "chosen", "chosen-back", "focus", "on-colour")];
    pen.save();
    pen.clip(new Path2D(`M${left},0 h${width} v${height} h${-width} z`));
    if (subject) {
      Object.assign(pen, { globalAlpha: 0.55, fillStyle: colours["chosen-back"] });
      pen.fillRect(xAt(subject.read), TOP - 2, Math.max(xAt(subject.read + subject.latency) - xAt(subject.read), 1), height);
      pen.globalAlpha = 1;
    }
    for (const tick of ticks(from, to, width / 100)) {
      Object.assign(pen, { fillStyle: colours.line }).fillRect(xAt(tick), 4, 1, height);
      Object.assign(pen, { fillStyle: colours.faint }).fillText(formatMoment(tick, to), xAt(tick) + 4, 9);
    }
    pen.font = `11px ${getComputedStyle(canvas).getPropertyValue("--mono")}`;
    const isSelected = labels.map((label) => label.section === state.model && label.workloads.includes(state.workload));
    const alpha = (lane) => (subject ? 0.5 : lane.row.lanes.length > 1 ? 0.99 : 1);
    const marked = lanes.reduce((count, lane) => count + drawLane(lane, isSelected, alpha(lane)), 0);
    for (const [lane, n] of subject ? spansOf(subject) : []) {
      drawSpan(lane, n, 1);
      if (isSelected[lane.labels[n]]) outline(lane, n, colours.chosen);
    }
    const aboutArrows = drawArrows(subject);
    if (cursor) outline(...cursor, colours.focus);
    pen.restore();
    for (const { title, top, isWait, rows: own } of queues) {
      const crowd = own.at(-1).lanes.length - 1;
      pen.fillStyle = isWait ? colours.faint : colours.ink;
      pen.fillText(title + (crowd && !left ? ` (${formatCount(crowd)} more in the last row)` : ""), 0, top + (left ? own[0].height / 2 : 8), (left || width) - 10);
      if (crowd && left) pen.fillText(`and ${formatCount(crowd)} more lanes`, 0, own.at(-1).top + 8, left - 10);
    }
    byId("window").textContent = [
      `Showing ${formatMicros(to - from)} of ${formatMicros(end - begin)}.`,
      marked ? `${formatCount(marked)} of these spans are the selected workload's.` : "",
      aboutArrows,
    ].join(" ");
  }

  function show(start, length) {
    length = clamp(length, 1, end - begin);
    from = clamp(start, begin, end - length);
    to = from + length;
    draw();
  }
  const middle = () => (cursor && cursor[0].starts[cursor[1]] >= from && cursor[0].starts[cursor[1]] <= to ? cursor[0].starts[cursor[1]] : (from + to) / 2);
  const zoom = (factor, around = middle()) => show(around - (around - from) * factor, (to - from) * factor);
  const pan = (share) => show(from + share * (to - from), to - from);

  function describe([lane, n]) {
    const owner = lane.owners[n], length = formatMicros(lane.ends[n] - lane.starts[n]), { name } = labels[lane.labels[n]];
    if (lane.kind === "user") return `Your code “${name}” took ${length}${items.has(owner) ? `, for ${nameOf(items.get(owner))}` : ""}.`;
    if (lane.kind !== "wait") return `${name} took ${length} on ${lane.device}${owner < 0 ? "" : `, for request ${describeRequest(owner)}`}.`;
    const { numbers, hasMore } = blockersOf(lane, n), behind = numbers.map(describeRequest).join(", ") + (hasMore ? " and others" : "");
    return `Request ${describeRequest(owner)} waited ${length} for ${lane.device === "host" ? lane.queue : lane.device}${behind && `, behind ${behind}`}.`;
  }

  function pointAt(span) {
    cursor = span;
    byId("span").textContent = span ? describe(span) : "";
    const isOutside = span && (span[0].ends[span[1]] < from || span[0].starts[span[1]] > to);
    show(isOutside ? span[0].starts[span[1]] - (to - from) / 4 : from, to - from);
  }

  let isSelecting = false; // a subject that is chosen here is in view already
  function select() {
    if (!cursor) return;
    const { section, workloads } = labels[cursor[0].labels[cursor[1]]], subject = subjectOf(...cursor);
    isSelecting = true;
    if (workloads?.length) update({ model: section, workload: workloads[0] });
    if (subject) choose(subject);
    isSelecting = false;
  }

  function spanAt({ offsetX, offsetY }) {
    const row = offsetX >= left && rows.find((each) => offsetY >= each.top && offsetY <= each.top + each.height);
    const spans = (row ? row.lanes : []).map((lane) => [lane, firstAfter(lane, timeAt(offsetX - 1))]);
    return spans.findLast(([lane, n]) => lane.starts[n] <= timeAt(offsetX + 2)) ?? null;
  }

  const near = (lane, time) => [lane, Math.min(firstAfter(lane, time + 1), lane.ends.length - 1)];
  const along = (count) => () => pointAt(cursor ? [cursor[0], clamp(cursor[1] + count, 0, cursor[0].ends.length - 1)] : near(lanes[0], from));
  const across = (count) => () =>
    pointAt(cursor ? near(lanes[clamp(lanes.indexOf(cursor[0]) + count, 0, lanes.length - 1)], cursor[0].starts[cursor[1]]) : near(lanes[0], from));
  onKeys(canvas, {
    ArrowRight: along(1), ArrowLeft: along(-1), Home: along(-Infinity), End: along(Infinity), ArrowDown: across(1), ArrowUp: across(-1),
    "Shift+ArrowRight": () => pan(0.2), "Shift+ArrowLeft": () => pan(-0.2), Enter: select,
    "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2), 0: () => show(begin, Infinity),
  });

  let grip = null;
  canvas.addEventListener("pointerdown", (event) => {
    grip = { x: event.offsetX, from, hasMoved: false };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (grip && (grip.hasMoved ||= Math.abs(event.offsetX - grip.x) > 3)) {
      return show(grip.from - ((event.offsetX - grip.x) / width) * (to - from), to - from);
    }
    const span = spanAt(event);
    canvas.title = span ? describe(span) : "";
  });
  canvas.addEventListener("pointerup", (event) => {
    if (!grip?.hasMoved) {
      pointAt(spanAt(event));
      select();
    }
    grip = null;
  });
  canvas.addEventListener("pointercancel", () => (grip = null));
  // A plain turn of the wheel is left to the page. A pinch on a touchpad arrives with Ctrl.
  canvas.addEventListener("wheel", (event) => {
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(event.deltaY / 400), timeAt(Math.max(event.offsetX, left)));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX / width);
    else return;
    event.preventDefault();
  }, { passive: false });
  byId("zoom-in").addEventListener("click", () => zoom(0.5));
  byId("zoom-out").addEventListener("click", () => zoom(2));
  byId("zoom-all").addEventListener("click", () => show(begin, Infinity));
  clearers.push(() => cursor && pointAt(null));
  watch(["subject"], () => {
    const subject = subjects[state.subject];
    if (subject && !isSelecting) show(subject.read - 0.3 * subject.latency - 50, 1.6 * subject.latency + 100);
    else draw();
  });
  watch(["model", "workload", "layout"], draw);
})();
