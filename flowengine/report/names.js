// Shortens names, such as "/encoder/layers.3/attention/MatMul", so that they keep the parts in which they differ.

// Returns a function of one of the names and the letters that there is room for.
function shortener(names) {
  const sorted = [...new Set(names)].sort(), places = new Map(sorted.map((name, place) => [name, place]));
  // For each name, how many letters it has in common with the one before.
  const common = sorted.map((name, place) => {
    let length = 0;
    while (place && length < name.length && name[length] === sorted[place - 1][length]) length++;
    return length;
  });
  // The nearest name in that direction which has fewer in common with the one before it.
  const skips = (step) => {
    const found = [];
    for (let n = step > 0 ? sorted.length - 1 : 0; n >= 0 && n < sorted.length; n -= step) {
      for (found[n] = n + step; common[found[n]] >= common[n];) found[n] = found[found[n]];
    }
    return found;
  };
  const onward = skips(1), back = skips(-1);

  // The positions at which it first differs from each other name, from the last to the first.
  function differences(name) {
    const found = new Set(), place = places.get(name) ?? 0;
    for (let n = place; n > 0; n = back[n]) found.add(common[n]);
    for (let n = place + 1; n < sorted.length; n = onward[n]) found.add(common[n]);
    return [...found].filter((position) => position < name.length).sort((a, b) => b - a);
  }

  // It keeps whole words if it can. With `isTerse`, the letters that differ come before any word.
  function cut(name, room, isTerse) {
    if (name.length <= room) return name;
    let kept = new Array(name.length).fill(false);
    // A gap of one letter takes as much room as the letter.
    const shown = (keep) => keep.map((is, n) => (is || (keep[n - 1] !== false && keep[n + 1] !== false) ? name[n] : keep[n - 1] === false ? "" : "…")).join("");
    const add = ([start, end]) => {
      const more = kept.slice().fill(true, start, end), fits = shown(more).length <= room;
      if (fits) kept = more;
      return fits;
    };
    const around = (pattern) => {
      const pieces = [...name.matchAll(pattern)].map((match) => [match.index, match.index + match[0].length]);
      return (position) => pieces.find(([, end]) => end > position);
    };
    const letter = around(/\d+|[^]/gu), word = around(/[\p{L}\d]+|[^]/gu), part = around(/[^/]*\/|[^/]+/gu);
    const positions = differences(name), last = name.length - 1;
    if (isTerse) positions.map(letter).forEach(add);
    for (const position of [last, ...positions]) if (!add(part(position)) && !add(word(position)) && position !== last) break;
    for (let n = last; n >= 0 && (kept[n] || add(letter(n))); n--);
    return shown(kept);
  }

  // Names that would look alike are cut again, tersely.
  const byRoom = new Map();
  function cutAll(room) {
    const alike = Map.groupBy(sorted, (name) => cut(name, room, false));
    return new Map([...alike].flatMap(([short, own]) => own.map((name) => [name, own.length > 1 ? cut(name, room, true) : short])));
  }

  return (name, room) => {
    if (name.length <= room) return name;
    room = Math.max(room, 4);
    if (!byRoom.has(room)) byRoom.set(room, cutAll(room));
    return byRoom.get(room).get(name) ?? `…${name.slice(1 - room)}`;
  };
}

// Compares so that "layer2" comes before "layer10".
const naturally = new Intl.Collator("en", { numeric: true }).compare;
