// The latency panel: a table of the groups, a chart of one group, and a list of its slowest subjects.
(() => {
  if (!subjects.length) return byId("latency-panel").remove();
  const LEFT = 56, TOP = 10, PLOT = 120, STRIP = 14, MOST_STREAMS = 8, MOST_LISTED = 100;
  const { groups } = report, canvas = byId("latency"), list = byId("subjects"), finder = byId("find-subject");
  const members = groups.map(() => []);
  for (const subject of subjects) members[subject.group].push(subject);
  let place = null;

  function addTable() {
    const cells = (name, figures) => [
      html("td", { title: name }, name),
      ...[formatCount(figures.count), formatCount(figures.dropped + figures.cancelled), ...(figures.latencies?.map(formatSeconds) ?? ["–", "–", "–"])]
        .map((text) => html("td", { class: "number" }, text)),
    ];
    const rows = groups.flatMap((group, n) => [
      html("tr", { tabindex: -1, "data-group": n }, ...cells(`${group.name}: ${group.noun}s`, group)),
      ...(group.streams.length > 1 && group.streams.length <= MOST_STREAMS ? group.streams : []).map((each) =>
        html("tr", { class: "stream" }, ...cells(`stream ${each.stream}`, each))),
    ]);
    if (rows.length < 2) return byId("groups").remove();
    const body = fill(html("tbody"), {}, rows), titles = ["Count", "Dropped", "Median", "99th percentile", "Longest"];
    const heading = html("tr", {}, html("th", {}, "Models"), ...titles.map((title) => html("th", { class: "number" }, title)));
    byId("groups").append(html("table", {}, html("thead", {}, heading), body));
    asList(body, ({ dataset }) => Number(dataset.group) !== state.group && update({ group: Number(dataset.group), subject: null }));
    watch(["group"], () => {
      for (const row of rows) row.classList.toggle("selected", row.dataset.group === String(state.group));
      setTabStop(body, body.querySelector(".selected"));
    });
  }

  // Those that were not done have no latency to show, and are marked on a strip below the axis.
  function draw() {
    const own = members[state.group], group = groups[state.group], deadline = 1e6 * group.deadline;
    const hasStrip = group.done < group.count, bottom = TOP + PLOT + (hasStrip ? STRIP + 6 : 0);
    const pen = clearedCanvas(canvas, bottom + 20), colours = theme("line", "faint", "computing", "bad", "chosen");
    const longest = 1e6 * (group.latencies?.[2] ?? 0), right = canvas.clientWidth - 8;
    const top = 1.08 * Math.max(longest, deadline <= 4 * longest || !longest ? deadline : 0, 1);
    const first = own[0].read, last = Math.max(own.at(-1).read, first + 1);
    const xAt = (time) => LEFT + 6 + ((time - first) / (last - first)) * (right - LEFT - 12);
    const yAt = (latency) => TOP + PLOT * (1 - latency / top);
    place = (subject) => [xAt(subject.read), subject.outcome === "done" ? yAt(subject.latency) : bottom - STRIP / 2];

    const write = (text, x, y, textAlign, fillStyle = colours.faint) => Object.assign(pen, { textAlign, fillStyle }).fillText(text, x, y);
    for (const tick of ticks(0, top, 5)) {
      pen.fillStyle = colours.line;
      pen.fillRect(LEFT, Math.round(yAt(tick)), right - LEFT, 1);
      write(tick ? formatMicros(tick) : "0", LEFT - 6, yAt(tick), "right");
    }
    for (const tick of ticks(first, last, (right - LEFT) / 90)) {
      write(formatMoment(tick, last), Math.min(xAt(tick), right - 12), bottom + 12, "center");
    }
    if (hasStrip) write(group.dropped ? "dropped" : "not done", LEFT - 6, bottom - STRIP / 2, "right", colours.bad);
    const size = own.length > 2000 ? 2 : own.length > 200 ? 3 : 5;
    for (const subject of own) {
      const [x, y] = place(subject), isDone = subject.outcome === "done";
      pen.fillStyle = isDone ? colours.computing : colours.bad;
      if (isDone) pen.fillRect(x - size / 2, y - size / 2, size, size);
      else pen.fillRect(x - 0.5, y - STRIP / 2, 1, STRIP);
    }
    if (deadline && deadline < top) {
      pen.fillStyle = colours.bad;
      for (let x = LEFT; x < right; x += 8) pen.fillRect(x, Math.round(yAt(deadline)), 4, 1);
      write("deadline", right, yAt(deadline) - 8, "right", colours.bad);
    }
    if (state.subject !== null) {
      Object.assign(pen, { strokeStyle: colours.chosen, lineWidth: 2 }).beginPath();
      pen.arc(...place(subjects[state.subject]), 6, 0, 2 * Math.PI);
      pen.stroke();
    }
  }

  function fillList() {
    const query = finder.value.trim().toLowerCase(), { noun } = groups[state.group];
    const matches = (subject) => subject.tag?.toLowerCase().includes(query) || String(subject.number) === query;
    const found = query ? subjects.filter(matches) : members[state.group].toSorted((a, b) => b.latency - a.latency);
    byId("subjects-title").textContent = query ? `${formatCount(found.length)} found` : `Slowest ${noun}s`;
    byId("latency-hint").textContent = `A dot for each ${noun}. Choose one to see where its time went.`;
    replace(list, found.slice(0, MOST_LISTED).map((subject) =>
      html("div", { role: "option", tabindex: -1, "data-subject": subject.position, title: nameOf(subject) },
        html("span", {}, nameOf(subject)),
        subject.outcome !== "done" && html("small", { class: "bad" }, subject.outcome),
        formatMicros(subject.latency),
      )));
    list.scrollTop = 0;
    markList();
  }

  function markList() {
    for (const entry of list.children) entry.setAttribute("aria-selected", entry.dataset.subject === String(state.subject));
    setTabStop(list, list.querySelector("[aria-selected='true']"));
  }

  function nearest({ offsetX, offsetY }) {
    const distance = ([x, y]) => Math.hypot(x - offsetX, y - offsetY);
    return members[state.group].reduce((a, b) => (distance(place(b)) < distance(place(a)) ? b : a));
  }

  const step = (count) => () => {
    const own = members[state.group];
    choose(own[clamp(own.indexOf(subjects[state.subject]) + count, 0, own.length - 1)]);
  };
  onKeys(canvas, { ArrowRight: step(1), ArrowLeft: step(-1), Home: step(-Infinity), End: step(Infinity) });
  canvas.addEventListener("click", (event) => choose(nearest(event)));
  asList(list, (entry) => choose(subjects[entry.dataset.subject]));
  finder.addEventListener("input", fillList);
  onKeys(finder, { Enter: () => list.firstChild?.click(), ArrowDown: () => list.firstChild?.click() });
  clearers.push(() => {
    if (!finder.value) return;
    finder.value = "";
    fillList();
  });
  addTable();
  watch(["group"], () => (finder.value ? markList() : fillList()));
  watch(["subject"], markList);
  watch(["group", "subject", "layout"], draw);
})();
