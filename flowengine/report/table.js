// The table of workloads. A missing figure sorts last, in both directions.
(() => {
  const rate = ({ operations, measured }) => (operations && measured ? operations / measured / 1e9 : null);
  const COLUMNS = [
    { title: "#", value: (_, number) => number, show: String },
    { title: "Name", value: (w) => w.name, show: (name) => html("bdi", { dir: "ltr" }, name), kind: "name" },
    { title: "Op", value: (w) => w.op, show: String, kind: "text" },
    { title: "Device", value: (w) => w.device, show: (d) => html("span", {}, swatch(d), d), kind: "text" },
    { title: "Predicted", value: (w) => w.seconds || null, show: formatSeconds },
    { title: "Measured", value: (w) => w.measured, show: formatSeconds },
    { title: "GFLOP/s", value: rate, show: (value) => value.toFixed(1) },
  ];
  const rows = report.workloads.map((workload, number) => {
    const values = COLUMNS.map((column) => column.value(workload, number));
    const cells = COLUMNS.map(({ show, kind }, n) =>
      html("td", { class: kind ?? "number" }, values[n] === null ? "" : show(values[n])));
    return { values, node: html("tr", { "data-workload": number, title: workload.name }, ...cells) };
  });
  const headings = COLUMNS.map(({ title, kind }, n) => {
    const heading = html("th", { class: kind ?? "number" }, html("button", {}, title));
    heading.addEventListener("click", () => sortBy(n));
    return heading;
  });

  function sortBy(column) {
    const before = headings[column].getAttribute("aria-sort");
    const isDescending = before ? before === "ascending" : column > 0 && !COLUMNS[column].kind;
    for (const heading of headings) heading.removeAttribute("aria-sort");
    headings[column].setAttribute("aria-sort", isDescending ? "descending" : "ascending");
    rows.sort(({ values: { [column]: a } }, { values: { [column]: b } }) =>
      (a === null) - (b === null) || ((a > b) - (a < b)) * (isDescending ? -1 : 1));
    byId("table").tBodies[0].replaceChildren(...rows.map((row) => row.node));
  }

  byId("table").tHead.rows[0].append(...headings);
  sortBy(0);
})();
