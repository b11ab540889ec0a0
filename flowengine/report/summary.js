// What the page opens with: the latency figures, the verdicts and the sentences.
(() => {
  const MOST_OPEN = 6;
  const { groups, models } = report;
  const lost = (group) => (group.noun === "item" ? "dropped" : "cancelled");
  const source = (group) => (group.noun === "item" ? counted(group.streams.length, "stream") : "outside any stream");

  function figuresOf(group) {
    const [median, high, longest] = group.latencies?.map(formatSeconds) ?? ["–", "–", "–"], count = group[lost(group)];
    return [
      [median, "median latency"],
      [high, "99th percentile"],
      [longest, "longest"],
      (group.noun === "item" || count) && [percent(count / group.count), `${lost(group)}: ${formatCount(count)} of ${formatCount(group.count)}`, count],
      group.failed && [formatCount(group.failed), "failed", true],
      group.rate !== null && [formatCount(Number(group.rate.toPrecision(3))), `${group.noun}s done a second`],
      group.deadline !== null && [formatSeconds(group.deadline), "deadline"],
    ];
  }

  function showFigures(caption, figures) {
    byId("figures-caption").textContent = caption;
    replace(byId("figures"), figures.filter(Boolean).map(([value, what, isBad]) =>
      html("div", {}, html("b", { class: isBad ? "bad" : "" }, value), html("small", {}, what))));
  }

  watch(["group"], () => {
    const group = groups[state.group], from = group.noun === "item" ? "being read" : "the call";
    showFigures(`${counted(group.count, group.noun)} of ${group.name} (${source(group)}). Latency is from ${from} to the result.`, figuresOf(group));
  });
  if (!groups.length) {
    watch(["model"], () => {
      const model = models[state.model];
      showFigures(model.name, [
        [formatSeconds(model.seconds), "predicted for one request"],
        [formatCount(model.workloads.length), "workloads"],
        ...model.arenaBytes.map(([device, bytes]) => [formatBytes(bytes), `of intermediate tensors on ${device}`]),
      ]);
    });
  }

  // Adds the first few nodes, and folds the others away.
  function addSome(parent, nodes, what, wrap) {
    fill(parent, {}, nodes.slice(0, MOST_OPEN));
    const rest = nodes.slice(MOST_OPEN);
    if (rest.length) parent.append(wrap(fill(html("details", {}, html("summary", {}, `More about ${what}`)), {}, rest)));
  }

  const worstFirst = groups.toSorted((a, b) => b.verdict.isFault - a.verdict.isFault);
  addSome(byId("verdicts"), worstFirst.map(({ verdict, ...group }) =>
    html("div", { class: verdict.isFault ? "verdict fault" : "verdict", "data-cause": verdict.cause },
      groups.length > 1 && html("small", {}, `${group.name} (${source(group)})`),
      html("h2", {}, verdict.title),
      html("p", {}, verdict.evidence),
      verdict.advice && html("p", {}, html("b", {}, "What to do: "), verdict.advice),
    )), "other streams and requests", (details) => details);
  byId("verdicts").hidden = !groups.length;

  const entry = (content) => html("li", {}, content);
  fill(byId("sentences"), {}, report.sentences.map(entry));
  addSome(byId("sentences"), models.flatMap((model) => model.sentences).map(entry), "the models", entry);
  document.title = `${report.title} · flowengine report`;
  byId("title").append(report.title);
})();
