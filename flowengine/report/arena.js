// The model's arenas: bytes upwards, and the order of the work to the right, with the peak and what is alive at it.
(() => {
  if (!report.models.length) return;
  const LEFT = 64, TOP = 20, PLOT = 150, BELOW = 34, MOST_OPEN = 4;
  const panel = byId("arenas");
  let showsAll = false;
  const selectable = ({ workload }) => (workload === null ? {} : { "data-workload": workload });

  function chart(arena, alive, width) {
    const { steps, peak, tensors } = arena, plot = Math.max(width - LEFT - 4, 1), bottom = TOP + PLOT;
    const xAt = (step) => LEFT + (plot * step) / steps.length, yAt = (bytes) => TOP + PLOT * (1 - bytes / arena.arena);
    const text = (x, y, anchor, words, more) => svg("text", { x, y, "text-anchor": anchor, ...more }, words);
    const peakX = xAt(peak + 0.5), isLeft = peak + 0.5 <= steps.length / 2;
    const picture = fill(svg("svg", { height: bottom + BELOW, tabindex: 0, role: "application", "aria-label": "Arena. The left and right arrows go from tensor to tensor." }), {}, [
      ...ticks(0, arena.arena, 5).flatMap((bytes) => [
        svg("line", { class: "grid", x1: LEFT, x2: LEFT + plot, y1: yAt(bytes), y2: yAt(bytes) }),
        text(LEFT - 6, yAt(bytes) + 4, "end", formatBytes(bytes)),
      ]),
      ...ticks(0, steps.length - 1 || 0.5, plot / 50).map((step) => text(xAt(step + 0.5), bottom + 14, "middle", String(step))),
      text(0, 0, "middle", "offset in the arena", { transform: `translate(9, ${TOP + PLOT / 2}) rotate(-90)` }),
      text(LEFT + plot / 2, bottom + 30, "middle", "steps that use the arena, in order"),
      ...tensors.map((tensor) => svg("rect", {
        x: xAt(tensor.first), width: xAt(tensor.last + 1) - xAt(tensor.first),
        y: yAt(tensor.offset + tensor.bytes), height: (PLOT * tensor.bytes) / arena.arena,
        fill: colourOf(arena.device), class: alive.includes(tensor) ? "alive" : "", ...selectable(tensor),
      }, svg("title", {}, `${tensor.name}\n${formatBytes(tensor.bytes)}`))),
      svg("line", { class: "peak", x1: peakX, x2: peakX, y1: 4, y2: bottom }),
      text(peakX + (isLeft ? 5 : -5), 12, isLeft ? "start" : "end", `peak: ${formatBytes(arena.lower_bound)}`, { class: "peak" }),
    ]);
    const writers = [...new Set(tensors.map((tensor) => tensor.workload))].filter((workload) => workload !== null);
    const step = (count) => () => select(writers[clamp(writers.indexOf(state.workload) + count, 0, writers.length - 1)] ?? null);
    onKeys(picture, { ArrowRight: step(1), ArrowLeft: step(-1) });
    return picture;
  }

  // A tensor may lie within another, such as a slice in its source, and then adds nothing to the peak.
  function listing(alive, width) {
    const shorten = shortener([...currentModel().workloads, ...alive].map((each) => each.name));
    const isInside = (tensor, n) => alive.slice(0, n).some((other) => other.offset <= tensor.offset && tensor.offset + tensor.bytes <= other.offset + other.bytes);
    const body = fill(html("tbody"), {}, alive.map((tensor, n) => html("tr", { tabindex: n ? -1 : 0, title: tensor.name, "data-writer": tensor.workload ?? "" },
      html("td", { style: "width: 46%" }, shorten(tensor.name, Math.floor((0.46 * Math.min(width, 900) - 24) / 7.3))),
      html("td", {}, isInside(tensor, n) ? "in another's bytes" : tensor.dtype + formatShape(tensor.shape)),
      html("td", { class: "number", style: "width: 72px" }, formatBytes(tensor.bytes)),
    )));
    asList(body, ({ dataset }) => select(dataset.writer ? Number(dataset.writer) : null));
    return html("div", { class: "scroller" }, html("table", { class: "alive" }, body));
  }

  function draw() {
    const { arenas, arenaBytes, hasAllArenas, name } = currentModel(), shown = showsAll ? arenas : arenas.slice(0, MOST_OPEN);
    const most = arenaBytes.map(([device, bytes]) => `${formatBytes(bytes)} on ${device}`).join(" and ");
    byId("arena-total").textContent = [
      most ? `A request of ${name} holds arenas of at most ${most}.` : hasAllArenas ? `${name} needs no arena.` : "",
      hasAllArenas ? "" : "Arenas whose sizes come from data are left out until a request has used them.",
    ].join(" ");
    const boxes = shown.map(() => html("div"));
    const more = shown.length < arenas.length && link(`Show ${counted(arenas.length - shown.length, "smaller arena")}`, () => {
      showsAll = true;
      draw();
      markSelected();
      panel.querySelectorAll("svg")[MOST_OPEN].focus();
    });
    replace(panel, [...boxes, more]);
    const width = boxes[0]?.clientWidth, hasStages = arenas.some((arena) => arena.stage || arena.within !== null);
    shown.forEach((arena, n) => {
      const alive = arena.tensors.filter(({ first, last, bytes }) => bytes && first <= arena.peak && arena.peak <= last).sort((a, b) => b.bytes - a.bytes);
      const part = !hasStages ? "" : arena.within === null ? `, stage ${arena.stage}` : `, in a body of ${arena.within}`;
      fill(boxes[n], {}, [
        html("h3", {}, swatch(colourOf(arena.device)), `${arena.device}${part}: ${formatBytes(arena.arena)} `,
          html("small", {}, `With no reuse it would be ${formatBytes(arena.unshared)}.`)),
        chart(arena, alive, width),
        html("p", { class: "note" }, `Alive at the peak, which is at step ${arena.peak}, ${currentModel().shorten(arena.steps[arena.peak], 80)}:`),
        listing(alive, width),
      ]);
    });
  }

  watch(["model", "layout"], draw);
})();
