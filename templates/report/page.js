"use strict";

const COLOURS = ["#2f6fde", "#e8792b", "#1f9e6e", "#d1428a", "#8659d6", "#14a3b8", "#b89410", "#d64541"];
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
// Plotly reads tags in names, and placeholders in hover templates.
const asText = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

const table = document.querySelector("#points table");
const allRows = table ? [...table.tBodies[0].rows] : [];
const shownRows = () => [...table.tBodies[0].rows].filter((row) => !row.hidden);

function trace(line, name, colour) {
  // A value with no neighbour makes no line, so it needs a marker.
  const isAlone = (y, i) => y !== null && (line.y[i - 1] ?? null) === null && (line.y[i + 1] ?? null) === null;
  return {
    x: line.x, y: line.y, name: asText(name),
    mode: line.x.length < 30 || line.y.some(isAlone) ? "lines+markers" : "lines",
    line: { color: colour, width: 2, dash: line.x.length > 2 ? "solid" : "dot" }, marker: { size: 5 },
    hovertemplate: `${asText(name)}<br>step %{x}: %{y}<extra></extra>`,
  };
}

// The table's first rows get a colour each. The rest are one grey trace, which stays fast with thousands.
function sweepTraces(lines) {
  const lineOfPoint = new Map(lines.map((line) => [line.point, line]));
  const rest = { x: [], y: [], text: [] };
  const coloured = [];
  shownRows().forEach((row, place) => {
    const line = lineOfPoint.get(Number(row.dataset.point));
    if (!line) return;
    if (place < COLOURS.length) {
      coloured.unshift(trace(line, row.dataset.label, COLOURS[place]));
    } else {
      rest.x.push(...line.x, null);
      rest.y.push(...line.y, null);
      rest.text.push(...Array(line.x.length + 1).fill(asText(row.dataset.label)));
    }
  });
  const grey = {
    ...rest, mode: "lines", line: { color: theme("--faint"), width: 1 }, opacity: 0.6,
    hovertemplate: "%{text}<br>step %{x}: %{y}<extra></extra>",
  };
  return [grey, ...coloured];
}

function draw(figure) {
  const chart = JSON.parse(figure.querySelector("script").textContent);
  const traces = table ? sweepTraces(chart.lines) : chart.lines.map((line, i) => trace(line, line.name, COLOURS[i]));
  const axis = { gridcolor: theme("--line"), zeroline: false, automargin: true, exponentformat: "SI" };
  const layout = {
    margin: { l: 30, r: 6, t: 10, b: 20 },
    paper_bgcolor: "transparent", plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 11, color: theme("--quiet") },
    xaxis: chart.large ? { ...axis, title: { text: "step", standoff: 4 } } : axis,
    yaxis: { ...axis, type: figure.querySelector("input").checked ? "log" : "linear" },
    showlegend: !table && traces.length > 1,
    legend: { x: 1, y: 1, xanchor: "right" },
    shapes: (chart.restarts ?? []).map((step) => ({
      type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
      line: { color: theme("--odd"), width: 1, dash: "dot" },
    })),
    annotations: (chart.events ?? []).map((event) => ({
      x: event.step, yref: "paper", y: 0.85, ax: 0, ay: -18, arrowhead: 2, arrowcolor: theme("--odd"),
      text: asText(event.kind), font: { color: theme("--odd") },
      hovertext: asText(event.message).replace(/(.{60,}?) /g, "$1<br>"),
    })),
  };
  Plotly.react(figure.querySelector(".plot"), traces, layout, { displayModeBar: false, responsive: true });
}

// Each chart is drawn when it comes near the window, so that a page with hundreds opens at once.
const figures = [...document.querySelectorAll("figure")];
const nearWindow = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    nearWindow.unobserve(target);
    draw(target);
  }
}, { rootMargin: "600px" });

function refresh() {
  if (table) {
    for (const row of allRows) row.style.removeProperty("--mark");
    shownRows().slice(0, COLOURS.length).forEach((row, place) => row.style.setProperty("--mark", COLOURS[place]));
  }
  figures.forEach((figure) => nearWindow.observe(figure));
}

// Numbers come before text, and cells with no value last, in both directions.
function sortBy(header, order) {
  table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", order);
  const collator = new Intl.Collator(undefined, { numeric: true });
  const keyed = allRows.map((row) => {
    const text = row.cells[header.cellIndex].dataset.value.trim();
    return { row, text, kind: text === "" ? 2 : Number.isFinite(Number(text)) ? 0 : 1 };
  });
  const sign = order === "ascending" ? 1 : -1;
  keyed.sort((a, b) => a.kind - b.kind || sign * (a.kind ? collator.compare(a.text, b.text) : a.text - b.text));
  table.tBodies[0].replaceChildren(...keyed.map(({ row }) => row));
  refresh();
}

function filterBy(text) {
  const words = text.toLowerCase().split(/\s+/);
  for (const row of allRows) {
    const about = `${row.dataset.label} ${row.cells[1].textContent}`.toLowerCase();
    row.hidden = !words.every((word) => about.includes(word));
  }
  refresh();
}

for (const figure of figures) figure.querySelector("input").addEventListener("change", () => draw(figure));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", refresh);
addEventListener("beforeprint", () => figures.forEach(draw));
if (table) {
  for (const header of table.tHead.rows[0].cells) {
    const flipped = () => (header.getAttribute("aria-sort") === "ascending" ? "descending" : "ascending");
    header.addEventListener("click", () => sortBy(header, flipped()));
  }
  document.querySelector("#points input").addEventListener("input", (event) => filterBy(event.target.value));
}
refresh();
