"use strict";
// A list of rows in pages, beside the one that is open. Each page's own script follows this one, and calls `browse`.
// Users' and models' text reaches the page only as text nodes, through `append`.

const PAGE = 50;
const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("rows")?.textContent ?? "[]");

function element(name, className, ...children) {
  const node = document.createElement(name);
  node.className = className;
  node.append(...children);
  return node;
}

const tag = (kind, label) => element("span", `tag ${kind}`, label);
const panel = (heading, text) => element("div", "", element("h3", "", ...[heading].flat()), element("div", "text", text));
const pictures = (list) => list.map((src, index) => Object.assign(element("img", ""), { src, alt: `Image ${index + 1}` }));
const turns = (list) => (list.length === 1 ? list[0][1] : list.map(([role, text]) => `${role}: ${text}`).join("\n\n"));
const request = (list) => (list.findLast(([role]) => role === "user")?.[1] ?? "").slice(0, 200);

// Whether any of a row's texts holds what stands in the search field.
function hasWords(texts) {
  const words = byId("search").value.trim().toLowerCase();
  return !words || texts().some((text) => String(text).toLowerCase().includes(words));
}

// Returns the function that applies the filters again.
function browse({ matches, label, show }) {
  let [found, start] = [[], 0];

  function entry(row) {
    const [title, ...tags] = label(row);
    const button = element("button", "", element("div", "", title), element("div", "muted", ...tags));
    button.onclick = () => {
      for (const other of byId("list").children) other.setAttribute("aria-current", other === button);
      byId("transcript").replaceChildren(...show(row));
    };
    return button;
  }

  function turnTo(first) {
    start = first;
    const buttons = found.slice(start, start + PAGE).map(entry);
    byId("list").replaceChildren(...buttons);
    byId("list").scrollTop = 0;
    const total = found.length.toLocaleString("en");
    byId("count").textContent = buttons.length ? `${start + 1} to ${start + buttons.length} of ${total}` : "No matches";
    byId("previous").disabled = start === 0;
    byId("next").disabled = start + PAGE >= found.length;
    if (buttons.length) buttons[0].click();
    else byId("transcript").replaceChildren();
  }

  function refresh(id = null) {
    found = id === null ? matches() : rows.filter((row) => String(row.id) === id);
    turnTo(0);
    if (id !== null) byId("filters").scrollIntoView();
  }

  byId("filters").oninput = () => refresh();
  byId("previous").onclick = () => turnTo(start - PAGE);
  byId("next").onclick = () => turnTo(start + PAGE);
  window.onhashchange = () => refresh(new URLSearchParams(location.hash.slice(1)).get("row"));
  window.onhashchange();
  return refresh;
}
