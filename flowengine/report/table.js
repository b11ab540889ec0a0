// The table of workloads. A missing figure sorts last, in both directions.
(() => {
  if (!report.models.length) return;
  const LETTER = 7.3; // pixels, in the names' font
  const device = (name, w) => html("span", {}, swatch(colourOf(name)), name, w.is_fallback && html("span", { class: "badge" }, "fallback"));
  const COLUMNS = [
    { title: "#", width: 48, value: (_, number) => number, show: String },
    { title: "Name", value: (w) => w.name, show: () => "", kind: "name" },
    { title: "Op", width: 100, value: (w) => w.op, show: String, kind: "text" },
    { title: "Device", width: 108, value: (w) => w.device, show: device, kind: "text" },
    { title: "Predicted", width: 96, value: (w) => w.seconds || null, show: (s, w) => (w.is_measured ? "" : "~") + formatSeconds(s) },
    { title: "Measured", width: 96, value: (w) => w.measured, show: formatSeconds },
    { title: "Share", width: 70, value: (w) => w.share, show: percent },
    { title: "GFLOP/s", width: 86, value: (w) => w.rate, show: (value) => value.toFixed(1) },
  ];
  const table = byId("table"), body = table.tBodies[0];
  let rows = [], column = 0, isDescending = false, room = 0;

  const headings = COLUMNS.map(({ title, kind }, n) => {
    const heading = html("th", { class: kind ?? "number" }, html("button", {}, title));
    heading.addEventListener("click", () => {
      [column, isDescending] = [n, n === column ? !isDescending : n > 0 && !kind];
      arrange();
    });
    return heading;
  });

  function build() {
    const { workloads } = currentModel(), badge = workloads.some((workload) => workload.is_fallback) ? 70 : 0;
    COLUMNS.forEach(({ title, width }, n) => width && (headings[n].style.width = `${width + (title === "Device" ? badge : 0)}px`));
    table.style.minWidth = `${810 + badge}px`;
    const depthOf = ({ within }) => (within === null ? 0 : Math.min(depthOf(workloads[within]) + 1, 4));
    rows = workloads.map((workload, number) => {
      const values = COLUMNS.map((each) => each.value(workload, number));
      const cells = COLUMNS.map(({ show, kind }, n) => html("td", { class: kind ?? "number" }, values[n] !== null && show(values[n], workload)));
      const depth = depthOf(workload);
      if (depth) fill(cells[1], { class: "name inner", style: `padding-left: ${8 + 2 * LETTER * (depth - 1)}px` }, []);
      return { workload, depth, values, name: cells[1], node: html("tr", { "data-workload": number, tabindex: -1, title: workload.name }, ...cells) };
    });
    room = 0;
  }

  function writeNames() {
    const letters = Math.floor((headings[1].clientWidth - 16) / LETTER), { shorten } = currentModel();
    for (const row of rows) {
      if (letters !== room) row.short = shorten(row.workload.name, letters - 2 * row.depth);
      const fused = matchesOf(row.workload) ?? [];
      replace(row.name, [row.short, fused.length && html("small", {}, `has ${shorten(fused[0], letters - 4)}`)]);
    }
    room = letters;
  }

  function arrange() {
    for (const heading of headings) heading.removeAttribute("aria-sort");
    headings[column].setAttribute("aria-sort", isDescending ? "descending" : "ascending");
    const compare = COLUMNS[column].kind ? naturally : (a, b) => a - b;
    const shown = rows.filter((row) => matchesOf(row.workload)).sort(({ values: { [column]: a } }, { values: { [column]: b } }) =>
      (a === null) - (b === null) || compare(a, b) * (isDescending ? -1 : 1));
    replace(body, shown.map((row) => row.node));
    for (const { node, values } of shown) node.classList.toggle("selected", values[0] === state.workload);
    setTabStop(body, rows[state.workload]?.node);
    table.parentElement.scrollTop = 0;
    const others = report.models.filter((model) => model !== currentModel() && model.workloads.some(matchesOf)).map((model) => model.name);
    byId("matches").textContent = state.query
      ? `${formatCount(shown.length)} of ${formatCount(rows.length)} match.${others.length ? ` There are matches in ${others.join(", ")}.` : ""}`
      : "Measured times are medians for a request. ~ marks a guess.";
  }

  table.tHead.rows[0].append(...headings);
  asList(body, (row) => select(Number(row.dataset.workload)));
  watch(["model"], build);
  watch(["model", "query", "layout"], writeNames);
  watch(["model", "query"], arrange);
  watch(["workload"], () => setTabStop(body, rows[state.workload]?.node));
})();
