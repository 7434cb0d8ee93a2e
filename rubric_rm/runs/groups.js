// A run's groups. Each shows its best sample beside its worst, and then the others.

const number = (value) => (value === null ? "none" : String(Number(value.toPrecision(3))));
const figures = (sample) => `reward ${number(sample.reward)}${sample.score === null ? "" : `, score ${number(sample.score)}`} `;

function samplePanel(sample, title) {
  const node = panel([`${title}: ${figures(sample)}`, ...sample.tags.map((each) => tag(...each))], sample.text);
  node.className = "sample";
  if (sample.reasons) node.append(panel("The judge's reasons", sample.reasons));
  return node;
}

function showGroup({ prompt, samples }) {
  const last = samples.length - 1;
  const differ = samples[0].reward !== samples[last].reward;
  const title = (place) => (differ && place === 0 ? "Best" : differ && place === last ? "Worst" : `Sample ${place + 1}`);
  const panels = samples.map((sample, place) => samplePanel(sample, title(place)));
  return [
    element("details", "", element("summary", "", "Prompt"), element("div", "text", prompt)),
    element("div", "columns", ...new Set([panels[0], panels[last]])),
    element("div", "columns", ...panels.slice(1, last)),
  ];
}

if (rows.length) {
  const steps = [...new Set(rows.map((row) => row.step))].sort((a, b) => a - b);
  byId("step").append(...steps.map((step) => new Option(`Step ${step}`, step)));
  const texts = (row) => [row.prompt, ...row.samples.flatMap((sample) => [sample.text, sample.reasons])];
  browse({
    matches: () => rows.filter((row) => ["", String(row.step)].includes(byId("step").value) && hasWords(() => texts(row))),
    label: (row) => [row.request, `step ${row.step}, rewards ${row.samples.map((each) => number(each.reward)).join(" ")}`],
    show: showGroup,
  });
}
