// The DAG, coloured by device. Edges between devices are bold, and the workloads of bodies are dashed.
(() => {
  if (!report.models.length) return;
  const COLUMN = 168, ROW = 48, WIDTH = 156, HEIGHT = 32, LETTERS = 24;
  const picture = byId("graph"), scroller = picture.parentElement;
  const at = ([column, row]) => [(column + 0.5) * COLUMN, (row + 0.5) * ROW];
  let boxes = [];

  function edgePath(edge, workloads) {
    const [first, ...rest] = edge.points.map(at);
    let d = `M${first}`, [x, y] = first;
    for (const [nextX, nextY] of rest) {
      d += `C${x},${(y + nextY) / 2} ${nextX},${(y + nextY) / 2} ${nextX},${nextY}`;
      [x, y] = [nextX, nextY];
    }
    return svg("path", { d, class: workloads[edge.from].device !== workloads[edge.to].device ? "crossing" : "" });
  }

  function draw() {
    const { workloads, graph: { nodes, edges }, shorten } = currentModel();
    const points = [...nodes, ...edges.flatMap((edge) => edge.points)];
    const extent = (axis) => maximum(points.map((point) => point[axis])) + 1;
    boxes = workloads.map((workload, number) => {
      const marks = [workload.is_fallback && "fallback", workload.within !== null && "inner"].filter(Boolean);
      const op = workload.op + (workload.is_fallback ? " · fallback" : "");
      return svg("g", { "data-workload": number, class: marks.join(" "), transform: `translate(${at(nodes[number])})` },
        svg("title", {}, workload.name),
        svg("rect", { x: -WIDTH / 2, y: -HEIGHT / 2, width: WIDTH, height: HEIGHT, rx: 6, fill: colourOf(workload.device) }),
        svg("text", { y: -2, class: "op" }, op.length > LETTERS ? `…${op.slice(1 - LETTERS)}` : op),
        svg("text", { y: 11 }, shorten(workload.name, LETTERS)),
      );
    });
    replace(fill(picture, { width: extent(0) * COLUMN, height: extent(1) * ROW }, []), [...edges.map((edge) => edgePath(edge, workloads)), ...boxes]);
    const key = (style, text) => html("span", {}, html("i", { class: "swatch", style }), text);
    replace(byId("legend"), [
      ...[...new Set(workloads.map((each) => each.device))].map((device) =>
        key(`background: ${colourOf(device)}`, device === "host" ? "deferred to the host" : device)),
      workloads.some((each) => each.is_fallback) && key("border: 2px solid var(--bad)", "fallback"),
      workloads.some((each) => each.within !== null) && key("border: 1px dashed var(--ink)", "in an If or a Loop"),
    ]);
    scroller.scrollTo(nodes.length ? at(nodes[0])[0] - scroller.clientWidth / 2 : 0, 0);
  }

  // Up and down follow the edges. Left and right go through the workloads in order.
  const move = (next) => () => boxes.length && select(state.workload === null ? 0 : (next(currentModel().graph.edges) ?? state.workload));
  onKeys(scroller, {
    ArrowDown: move((edges) => edges.find((edge) => edge.from === state.workload)?.to),
    ArrowUp: move((edges) => edges.find((edge) => edge.to === state.workload)?.from),
    ArrowRight: move(() => Math.min(state.workload + 1, boxes.length - 1)),
    ArrowLeft: move(() => Math.max(state.workload - 1, 0)),
  });
  watch(["model"], draw);
  watch(["model", "query"], () => {
    currentModel().workloads.forEach((workload, number) => boxes[number].classList.toggle("unmatched", !matchesOf(workload)));
    const first = state.query && picture.querySelector("g:not(.unmatched)");
    if (first) reveal(first);
  });
})();
