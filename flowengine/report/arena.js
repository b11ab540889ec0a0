// Each device's arena: bytes upwards, and the order of the workloads to the right.
(() => {
  if (!report.tensors.length) return byId("arena-panel").remove();
  for (const { device, arena, lower_bound: mostLive, unshared } of report.arenas.filter((each) => each.arena)) {
    const tensors = report.tensors.filter((tensor) => tensor.device === device);
    const start = tensors.reduce((least, tensor) => Math.min(least, tensor.first), Infinity);
    const end = tensors.reduce((most, tensor) => Math.max(most, tensor.last + 1), 0);
    const map = svg("svg", { viewBox: `0 0 ${end - start} 1000`, preserveAspectRatio: "none" });
    for (const { workload, offset, bytes, first, last } of tensors) {
      const box = { x: first - start, width: last + 1 - first, y: 1000 * (1 - (offset + bytes) / arena) };
      map.append(svg("rect", { ...box, height: (1000 * bytes) / arena, fill: colourOf.get(device), "data-workload": workload },
        svg("title", {}, `${report.workloads[workload].name}\n${formatBytes(bytes)}`),
      ));
    }
    const note = ` At most ${formatBytes(mostLive)} is live. With no reuse it would be ${formatBytes(unshared)}.`;
    byId("arenas").append(html("div", {}, swatch(device), `${device}: ${formatBytes(arena)}.`, html("small", {}, note), map));
  }
})();
