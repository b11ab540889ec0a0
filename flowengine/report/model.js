// The choice of a model, the search, and what is said about the selected workload.
const currentModel = () => report.models[state.model];
const select = (workload) => update({ workload });

// The nodes fused into the workload that match the search, or null if nothing of it does.
function matchesOf(workload) {
  const has = (text) => text.toLowerCase().includes(state.query);
  if (has(workload.name) || has(workload.op)) return [];
  const fused = workload.sources.filter(has);
  return fused.length || workload.device.toLowerCase() === state.query || (workload.is_fallback && state.query === "fallback") ? fused : null;
}

function markSelected() {
  for (const node of document.querySelectorAll("[data-workload].selected")) node.classList.remove("selected");
  for (const node of document.querySelectorAll(`[data-workload="${state.workload}"]`)) {
    node.classList.add("selected");
    reveal(node);
  }
}

(() => {
  if (!report.models.length) return ["model-panel", "arena-panel"].forEach((id) => byId(id).remove());
  const menu = byId("model"), search = byId("search");
  for (const model of report.models) model.shorten = shortener(model.workloads.map((workload) => workload.name));

  function explain() {
    const { workloads, critical } = currentModel(), workload = workloads[state.workload];
    if (!workload) {
      return [html("p", {}, "A workload is one kernel's work. Select one anywhere to see why it runs where it does, and which of the model's nodes were fused into it.")];
    }
    const fused = workload.sources.filter((source) => source !== workload.name), isOnHost = workload.device === "host";
    const facts = [
      isOnHost ? "It is a deferred node: the host runs it between segments, once its data is known." : `Result ${formatShape(workload.shape)}.`,
      workload.within !== null && `It is in a body of ${workloads[workload.within].name}. Its predicted time is for one run, and its measured time for all the runs in a request.`,
      workload.has_body && "The workloads of its bodies follow it in the table.",
      workload.namesakes && `Its measured time includes ${counted(workload.namesakes, "other workload")} of the same name.`,
      workload.share && workload.measured === null && "In this trace it ran on another device.",
      critical.includes(state.workload) && "On the critical path.",
      fused.length && `It does the work of ${fused.join(", ")}.`,
    ];
    return [
      swatch(colourOf(workload.device)),
      html("b", {}, workload.name),
      ` ${workload.is_fallback ? "falls back to" : "runs on"} ${workload.device}: ${workload.reason}.`,
      html("p", {}, facts.filter(Boolean).join(" ")),
    ];
  }

  fill(menu, {}, report.models.map((model) => html("option", {}, model.name)));
  menu.addEventListener("change", () => update({ model: menu.selectedIndex, workload: null }));
  search.addEventListener("input", () => update({ query: search.value.trim().toLowerCase() }));
  const toFirstMatch = () => byId("table").tBodies[0].firstChild?.click();
  onKeys(search, { Enter: toFirstMatch, ArrowDown: toFirstMatch });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input") || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    search.focus();
  });
  document.addEventListener("click", (event) => {
    const node = event.target.closest("[data-workload]");
    if (node) select(Number(node.dataset.workload));
  });
  clearers.push(() => (search.value = ""));
  watch(["model"], () => {
    const { inputs } = currentModel(), shapes = inputs.slice(0, 3).map((input) => `${input.name} ${formatShape(input.shape)}`);
    menu.selectedIndex = state.model;
    byId("model-facts").textContent = inputs.length ? `Planned for ${shapes.join(", ")}${inputs.length > 3 ? " and more" : ""}` : "";
  });
  watch(["model", "workload"], () => replace(byId("selection"), explain()));
})();
