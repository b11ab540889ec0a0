// The DAG, coloured by device. Edges between devices are bold.
(() => {
  const COLUMN = 138, ROW = 48, WIDTH = 126, HEIGHT = 32, LETTERS = 19;
  const { nodes, edges } = report.graph, picture = byId("graph");
  const points = [...nodes, ...edges.flatMap((edge) => edge.points)];
  const extent = (axis) => points.reduce((most, point) => Math.max(most, point[axis]), 0) + 1;
  const at = ([column, row]) => [(column + 0.5) * COLUMN, (row + 0.5) * ROW];
  const short = (text) => (text.length > LETTERS ? `…${text.slice(1 - LETTERS)}` : text);
  fill(picture, { width: extent(0) * COLUMN, height: extent(1) * ROW }, []);

  for (const edge of edges) {
    const [first, ...rest] = edge.points.map(at);
    let d = `M${first}`, [x, y] = first;
    for (const [nextX, nextY] of rest) {
      d += `C${x},${(y + nextY) / 2} ${nextX},${(y + nextY) / 2} ${nextX},${nextY}`;
      [x, y] = [nextX, nextY];
    }
    const crosses = report.workloads[edge.from].device !== report.workloads[edge.to].device;
    picture.append(svg("path", { d, class: crosses ? "crossing" : "" }));
  }
  report.workloads.forEach((workload, number) => {
    const box = { x: -WIDTH / 2, y: -HEIGHT / 2, width: WIDTH, height: HEIGHT, rx: 6 };
    picture.append(svg("g", { "data-workload": number, transform: `translate(${at(nodes[number])})` },
      svg("title", {}, workload.name),
      svg("rect", { ...box, fill: colourOf.get(workload.device) }),
      svg("text", { y: -2, "font-weight": 600 }, short(workload.op)),
      svg("text", { y: 11, "font-size": 10 }, short(workload.name)),
    ));
  });

  const devices = new Set(report.workloads.map((workload) => workload.device));
  byId("legend").append(...[...devices].map((device) => html("span", {}, swatch(device), device)));
  const scroller = picture.parentElement;
  if (nodes.length) scroller.scrollLeft = at(nodes[0])[0] - scroller.clientWidth / 2;
})();
