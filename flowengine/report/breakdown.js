// Where the chosen subject's time went. With none chosen, it shows the mean of the group's finished ones.
(() => {
  if (!subjects.length) return;
  const KINDS = { waiting: "waiting", computing: "computing", user: "your code", host: "on the host" }, MOST_NAMED = 8;
  const { parts, breakdowns } = report.subjects, colour = (kind) => swatch(`var(--${kind})`);

  function meanParts(chosen) {
    const times = new Map();
    for (const { position } of chosen) {
      const own = breakdowns[position];
      for (let n = 0; n < own.length; n += 2) times.set(own[n], (times.get(own[n]) ?? 0) + own[n + 1] / chosen.length);
    }
    return [...times].map(([part, time]) => ({ ...parts[part], time })).sort((a, b) => b.time - a.time);
  }

  function picture(chosen) {
    const found = meanParts(chosen), sum = (some) => some.reduce((total, part) => total + part.time, 0), total = sum(found);
    const kinds = Object.keys(KINDS).map((kind) => [kind, sum(found.filter((part) => part.kind === kind))]).filter(([, time]) => time);
    return [
      html("div", { class: "stack" }, ...kinds.map(([kind, time]) => html("i", { style: `flex: ${time / total}; background: var(--${kind})` }))),
      html("p", { class: "legend kinds" }, ...kinds.map(([kind, time]) => html("span", {}, colour(kind), `${KINDS[kind]} `, html("b", {}, formatMicros(time))))),
      html("ul", { class: "parts" }, ...found.filter(({ time }, n) => n < MOST_NAMED || time >= total / 100).map(({ kind, text, time }) =>
        html("li", {}, colour(kind), html("b", {}, formatMicros(time)), html("small", {}, percent(time / total)), html("span", {}, text)))),
    ];
  }

  function requestList(lead, numbers, hasMore, isLinked) {
    const entries = numbers.slice(0, MOST_NAMED).map((number) => {
      const subject = isLinked && requests.get(number)?.subject;
      return subject ? link(describeRequest(number), () => { choose(subject); byId("latency").focus({ preventScroll: true }); }) : describeRequest(number);
    });
    const end = hasMore || numbers.length > MOST_NAMED ? " and others." : ".";
    return numbers.length > 0 && html("p", { class: "note" }, lead, ...entries.flatMap((entry, n) => [n ? ", " : "", entry]), end);
  }

  function aboutSubject(subject) {
    const waits = spansOf(subject).filter(([lane]) => lane.kind === "wait").map(([lane, n]) => blockersOf(lane, n));
    const ending = subject.outcome === "done" ? "took" : `${subject.outcome === "failed" ? "" : "was "}${subject.outcome} after`;
    const origin = subject.stream < 0 ? "called" : `read by stream ${subject.stream}`;
    return [
      html("h3", {}, `${nameOf(subject)} ${ending} ${formatMicros(subject.latency)} `, html("small", {}, `${origin} at ${(subject.read / 1e6).toFixed(3)} s`)),
      ...picture([subject]),
      requestList("Its requests: ", subject.requests, false, false),
      requestList("It waited behind: ", [...new Set(waits.flatMap((wait) => wait.numbers))], waits.some((wait) => wait.hasMore), true),
    ];
  }

  function aboutGroup(group) {
    const all = subjects.filter((subject) => subject.group === state.group), done = all.filter((subject) => subject.outcome === "done");
    const chosen = done.length ? done : all, mean = chosen.reduce((total, subject) => total + subject.latency, 0) / chosen.length;
    return [html("h3", {}, `On average, ${done.length ? "a finished" : "an unfinished"} ${group.noun} took ${formatMicros(mean)}`), ...picture(chosen)];
  }

  watch(["group", "subject"], () =>
    replace(byId("breakdown"), state.subject === null ? aboutGroup(report.groups[state.group]) : aboutSubject(subjects[state.subject])));
})();
