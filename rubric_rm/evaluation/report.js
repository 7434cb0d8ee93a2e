const FLAGS = { wrong: "wrong", flip: "order flip", failure: "failure" };
const subsets = [...new Set(rows.map((row) => row.subset))];
const flagsOf = (row) => Object.keys(FLAGS).filter((flag) => row[flag]);

function matches() {
  const wanted = Object.keys(FLAGS).filter((flag) => byId(flag).checked);
  const subset = subsets[byId("subset").selectedIndex - 1];
  const found = rows.filter(
    (row) =>
      wanted.every((flag) => row[flag]) &&
      (subset === undefined || row.subset === subset) &&
      hasWords(() => [row.id, turns(row.conversation), ...row.responses.map(turns), ...row.calls.map((call) => call.text)]),
  );
  return byId("order").selectedIndex ? found.sort((a, b) => chanceOfRight(a) - chanceOfRight(b)) : found;
}

function chanceOfRight(row) {
  const chance = (call) => {
    if (call.probability === null) return Number(isFine(row, call));
    return row.right.includes(call.shown[0]) ? call.probability : 1 - call.probability;
  };
  return row.calls.reduce((sum, call) => sum + chance(call), 0) / row.calls.length;
}

const isFine = (item, call) => !call.failure && (call.shown.length === 1 || item.right.includes(call.outcome));

function describe(item, calls, call) {
  const { shown, outcome } = call;
  let name = shown.length === 1 ? `Response ${shown[0] + 1}` : "Four responses";
  if (shown.length === 2) name = shown[0] < shown[1] ? "Original order" : "Swapped order";
  if (calls.some((other) => other.vote)) name += `, vote ${call.vote + 1}`;
  if (call.failure) return `${name}: ${call.failure}`;
  if (shown.length === 1) return `${name}: rated ${outcome}`;
  if (!shown.includes(outcome)) return `${name}: a tie`;
  const odds = call.probability === null ? "" : ` (${(100 * call.probability).toFixed(1)}% for A)`;
  return `${name}: picked ${"ABCD"[shown.indexOf(outcome)]}${odds}, ${isFine(item, call) ? "right" : "wrong"}`;
}

function transcript(item, calls, call) {
  const tabs = calls.map((other) => {
    const tab = element("button", isFine(item, other) ? "" : "wrong", describe(item, calls, other));
    tab.setAttribute("aria-pressed", other === call);
    tab.onclick = () => {
      byId("transcript").replaceChildren(...transcript(item, calls, other));
      byId("transcript").querySelector("[aria-pressed=true]").focus();
    };
    return tab;
  });
  const responses = call.shown.map((index, position) => {
    const heading = [call.shown.length === 1 ? "Response " : `Response ${"ABCD"[position]} `];
    if (item.right.includes(index)) heading.push(tag("right", "labelled better"));
    if (call.shown.length > 1 && call.outcome === index) heading.push(tag("", "picked"));
    return panel(heading, turns(item.responses[index]));
  });
  const part = (value) => (Array.isArray(value) ? call.text.slice(...value) : value);
  const rubric = part(call.rubric);
  const label = element("summary", "", `Whole output, ${call.completion_tokens} tokens `);
  if (call.flaw) label.append(tag("flaw", call.flaw));
  const output = element("details", "", label, element("div", "text", call.text));
  output.open = Boolean(call.failure) || !call.reasoning;
  return [
    panel("Conversation", turns(item.conversation)),
    ...pictures(item.images),
    ...(item.rubric ? [panel("Given rubric", item.rubric)] : []),
    ...(item.reference ? [panel("Reference answer", item.reference)] : []),
    element("div", "tabs", ...tabs),
    element("div", "columns", ...(rubric && rubric !== item.rubric ? [panel("Rubric", rubric)] : []), ...responses),
    ...(call.reasoning ? [panel("Reasoning", part(call.reasoning))] : []),
    ...(call.detail ? [panel("What went wrong", call.detail)] : []),
    output,
  ];
}

byId("subset").append(...subsets.map((subset) => element("option", "", subset)));
browse({
  matches,
  label: (row) => [
    request(row.conversation),
    ...(row.wrong || row.lost ? [] : [tag("right", "right")]),
    ...flagsOf(row).map((flag) => tag(flag, FLAGS[flag])),
    `${row.subset} · ${row.id}`,
  ],
  show: (row) => transcript(row, row.calls, row.calls.find((call) => !isFine(row, call)) ?? row.calls[0]),
});
