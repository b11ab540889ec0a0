// The theme, Esc, and the first drawing of the panels.
(() => {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)"), root = document.documentElement;
  const isDark = () => (root.style.colorScheme ? root.style.colorScheme === "dark" : prefersDark.matches);
  let width = root.clientWidth;

  function redraw(changes) {
    byId("theme").textContent = isDark() ? "Light theme" : "Dark theme";
    update({ ...changes, layout: state.layout + 1 });
  }

  byId("theme").addEventListener("click", () => {
    root.style.colorScheme = isDark() ? "light" : "dark";
    redraw();
  });
  prefersDark.addEventListener("change", () => redraw());
  new ResizeObserver(() => width !== (width = root.clientWidth) && requestAnimationFrame(() => redraw())).observe(root);
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    for (const clear of clearers) clear();
    update({ subject: null, workload: null, query: "" });
  });
  watch(["model", "workload", "layout"], markSelected);

  // It opens on the first stream in trouble, if there is one.
  const { groups, models } = report;
  const troubled = groups.findIndex((group) => group.verdict.isFault && group.noun === groups[0].noun);
  redraw({ group: groups.length ? Math.max(troubled, 0) : null, model: models.length ? 0 : null });
})();
