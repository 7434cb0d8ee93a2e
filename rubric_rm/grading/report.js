const score = (row) => (row.score === null ? "no score" : (100 * row.score).toFixed(1));
// A text field holds no line breaks.
const plain = (text) => text.replace(/\s+/g, " ").trim().toLowerCase();
const isMissed = (criterion) => criterion.met === (criterion.points < 0 !== (criterion.pass_criteria === "NO"));
const isDisputed = (criterion) => criterion.met !== null && criterion.human?.includes(!criterion.met);

function matches() {
  const [missed, chosen] = [plain(byId("criterion").value), byId("tag").value];
  const found = rows.filter(
    (row) =>
      (!byId("failed").checked || row.failures) &&
      (!byId("disputed").checked || row.criteria.some(isDisputed)) &&
      (!chosen || [row, ...row.criteria].some(({ tags }) => tags.includes(chosen))) &&
      (!missed || row.criteria.some((each) => isMissed(each) && plain(each.criterion).includes(missed))) &&
      hasWords(() => [row.id, turns(row.conversation), turns(row.response)]),
  );
  return byId("order").selectedIndex ? found.sort((a, b) => (a.score ?? 2) - (b.score ?? 2)) : found;
}

function verdictOf({ met, level = null, probability = null }) {
  if (level !== null) return `level ${level}`;
  return (met ? "met" : "not met") + (probability === null ? "" : ` (${(100 * probability).toFixed(0)}%)`);
}

function criterionLine(each) {
  const verdict = each.failure ? tag("flaw", each.failure) : tag(isMissed(each) ? "wrong" : "right", verdictOf(each));
  const people = each.human?.length ? `people: ${each.human.filter(Boolean).length} of ${each.human.length} met` : "";
  return element(
    "tr",
    "",
    element("td", "short", verdict, element("div", isDisputed(each) ? "flip" : "muted", people)),
    element("td", "short", `${each.points > 0 ? "+" : ""}${each.points}`),
    element("td", "long", each.criterion, element("div", "muted", each.tags.join(", "))),
    element("td", "long", each.reason),
  );
}

function show(row) {
  const headings = ["Verdict", "Points", "Criterion", "The grader's reason"].map((name) => element("th", "", name));
  const table = element("table", "grid", element("thead", "", element("tr", "", ...headings)), ...row.criteria.map(criterionLine));
  table.id = "criteria";
  return [
    element("div", "columns", panel("Conversation", turns(row.conversation)), panel(`Response: ${score(row)}`, turns(row.response))),
    ...pictures(row.images),
    row.criteria.length ? table : panel(row.failure ?? `Rated ${row.rating} of 10`, row.reason),
  ];
}

const refresh = browse({
  matches,
  label: (row) => [request(row.conversation), tag(row.failures ? "failure" : "", score(row)), row.id],
  show,
});
for (const button of document.querySelectorAll("#missed button")) {
  button.onclick = () => {
    byId("criterion").value = button.textContent.replace(/\s+/g, " ");
    refresh();
    byId("filters").scrollIntoView();
  };
}
