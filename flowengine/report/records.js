// Unpacks the trace's columns. A subject is a stream's item, or a request made outside any stream. Times are in µs.

function runningTotals(steps) {
  let total = 0;
  return steps.map((step) => (total += step));
}

const modelNames = new Map(report.modelNames);

const requests = new Map();
{
  const { numbers, tags, kinds, kindList } = report.requests, tagNumbers = runningTotals(tags);
  runningTotals(numbers).forEach((number, n) => {
    const { model, priority } = kindList[kinds[n]];
    requests.set(number, { number, model, priority, tag: report.tags[tagNumbers[n]], subject: null });
  });
}

const items = new Map();
const subjects = (() => {
  const columns = report.subjects;
  const [numbers, tags, reads, made] = [columns.numbers, columns.tags, columns.reads, columns.requests].map(runningTotals);
  let taken = 0;
  return numbers.map((number, n) => {
    const subject = {
      position: n, number, group: columns.groups[n], stream: columns.streams[n], tag: report.tags[tags[n]],
      read: reads[n], latency: columns.latencies[n], outcome: columns.outcomeNames[columns.outcomes[n]],
      requests: made.slice(taken, (taken += columns.requestCounts[n])),
    };
    if (subject.stream >= 0) items.set(number, subject);
    for (const request of subject.requests) if (requests.has(request)) requests.get(request).subject = subject;
    return subject;
  });
})();

const lanes = report.timeline.lanes.map(({ edges, owners, ...lane }) => {
  const times = runningTotals(edges);
  return { ...lane, starts: times.filter((_, n) => n % 2 === 0), ends: times.filter((_, n) => n % 2), owners: runningTotals(owners) };
});

const withTag = (text, tag) => (tag === null ? text : `${text} “${tag}”`);
const nameOf = (subject) => withTag(`${subject.stream < 0 ? "Request" : "Item"} ${subject.number}`, subject.tag);
const choose = (subject) => update({ group: subject.group, subject: subject.position });

function describeRequest(number) {
  const request = requests.get(number);
  return request ? `${withTag(`#${number}`, request.tag)} (${modelNames.get(request.model)}, priority ${request.priority})` : `#${number}`;
}

// For a wait: some of the requests that it waited behind, and whether there are more.
function blockersOf(lane, n) {
  const [count, ...distances] = lane.blockers[n];
  return { numbers: distances.map((distance) => lane.owners[n] - distance), hasMore: count > distances.length };
}

// The first span of the lane that ends at or after `time`.
const firstAfter = (lane, time) => firstWhere(lane.ends.length, (n) => lane.ends[n] >= time);

// The subject's own spans, each as a lane and a position in it.
function spansOf(subject) {
  const found = [], own = new Set(subject.requests);
  for (const lane of lanes) {
    for (let n = firstAfter(lane, subject.read); lane.starts[n] <= subject.read + subject.latency + 1; n++) {
      if (lane.kind === "user" ? items.get(lane.owners[n]) === subject : own.has(lane.owners[n])) found.push([lane, n]);
    }
  }
  return found;
}
