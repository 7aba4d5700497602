"use strict";
// Users' text reaches the page only through textContent, and Plotly only after it was escaped.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const CHART_FACETS = ["model", "benchmark", "device"];
const ROW_FACETS = [...CHART_FACETS, "status"];
const CARDS_AT_ONCE = 6;
const PAGE_ROWS = 100;
const TALL = 720; // the height from which a chart gets a line of its own
const THICKEST_BAR = 44;
const LABEL_FONT = { family: "system-ui, sans-serif", size: 11 };

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function passes(item, facets) {
  return facets.every((facet) => !byId(facet).value || item.facets[facet] === byId(facet).value);
}

// Charts are drawn one at a time, so that the page answers meanwhile.
let drawing = Promise.resolve();

const isTall = (card) => card.layout.height >= TALL;

function overlaps(a, b) {
  return Math.abs(a.x - b.x) < (a.width + b.width) / 2 && Math.abs(a.y - b.y) < (a.height + b.height) / 2;
}

// Puts each label at the nearest free place. One that finds none is left to its point's hover text.
function placeLabels(plot, labels) {
  const area = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const fraction = (value, [low, high]) => (value - low) / (high - low);
  const pixels = (x, y) => ({
    x: area.width * fraction(x, plot.layout.xaxis.range),
    y: area.height * (1 - fraction(y, plot.layout.yaxis.range)),
  });
  const ruler = document.createElement("canvas").getContext("2d");
  ruler.font = `${LABEL_FONT.size}px ${LABEL_FONT.family}`;
  const taken = plot.data.flatMap(({ x, y }) => x.map((_, i) => ({ ...pixels(x[i], y[i]), width: 10, height: 10 })));
  const directions = [[0, -1], [-1, 0], [1, 0], [0, 1], [1, -1], [-1, -1], [1, 1], [-1, 1]];
  const annotations = labels.flatMap((label) => {
    const anchor = pixels(label.x, label.y);
    const [width, height] = [ruler.measureText(label.text).width + 4, 16];
    const places = [7, 20, 36].flatMap((distance) =>
      directions.map(([right, down]) => {
        const [ax, ay] = [right * (distance + width / 2), down * (distance + height / 2)];
        return { x: anchor.x + ax, y: anchor.y + ay, width, height, ax, ay, distance };
      }),
    );
    const isInside = ({ x, y }) => x > width / 2 && x < area.width - width / 2 && y > height / 2 && y < area.height - height / 2;
    const place = places.find((box) => isInside(box) && !taken.some((other) => overlaps(box, other)));
    if (!place) return [];
    taken.push(place);
    const arrowcolor = place.distance > 7 ? "#999" : "rgba(0,0,0,0)";
    return [{ ...label, ax: place.ax, ay: place.ay, font: LABEL_FONT, borderpad: 0, arrowhead: 0, arrowwidth: 1, standoff: 5, arrowcolor }];
  });
  return Plotly.relayout(plot, { annotations });
}

async function drawPlot(plot, card, layout) {
  const config = { displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
  await Plotly.newPlot(plot, structuredClone(card.traces), structuredClone(layout), config);
  if (layout.yaxis?.tickvals && card.traces[0].type === "bar" && (card.traces.length === 1 || layout.barmode === "stack")) {
    // A few bars in a card that its neighbour has stretched are not to grow thick.
    const lineHeight = plot.querySelector(".nsewdrag").getBoundingClientRect().height / layout.yaxis.tickvals.length;
    if (0.8 * lineHeight > THICKEST_BAR) await Plotly.restyle(plot, { width: THICKEST_BAR / lineHeight });
  }
  if (card.labels.length) {
    await placeLabels(plot, card.labels);
    plot.on("plotly_relayout", (changes) => "annotations" in changes || placeLabels(plot, card.labels));
  }
  // A card changes with the window, and when further cards join its line.
  let size = `${plot.clientWidth} ${plot.clientHeight}`;
  new ResizeObserver(() => {
    const before = size;
    size = `${plot.clientWidth} ${plot.clientHeight}`;
    if (size !== before && plot.data && plot.clientWidth) Plotly.Plots.resize(plot);
  }).observe(plot);
}

function drawCard(parent, card) {
  const element = add(parent, "article", "", isTall(card) ? "card tall" : "card");
  add(element, "h3", card.title);
  const plot = add(element, "div", "", "plot");
  if (card.caption) add(element, "p", card.caption, "quiet");
  const names = card.traces.filter((trace) => trace.name && trace.showlegend !== false).map((trace) => trace.name);
  const lines = names.flatMap((name) => name.split("<br>"));
  const legendLines = Math.min(lines.length, Math.ceil(lines.reduce((sum, line) => sum + line.length + 10, 0) / 40));
  const layout = {
    showlegend: true,
    legend: { orientation: "h", x: 0, xref: "container", y: 1, yref: "container", yanchor: "top", traceorder: "normal" },
    margin: { l: 10, r: 10, t: 10, b: 10 },
    font: { family: "system-ui, sans-serif", size: 12 },
    hovermode: "closest",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    ...card.layout,
    height: undefined, // It fills its card.
    autosize: true,
  };
  plot.style.minHeight = `${(card.layout.height ?? 280) + 19 * legendLines}px`;
  drawing = drawing
    .then(() => new Promise((resolve) => setTimeout(resolve)))
    .then(() => plot.isConnected && drawPlot(plot, card, layout))
    .catch(console.error);
}

function showCharts() {
  document.querySelectorAll("section.charts").forEach((section, index) => {
    const holder = section.querySelector(".cards");
    const more = section.querySelector(":scope > button");
    const waiting = data.sections[index].filter((card) => passes(card, CHART_FACETS));
    holder.querySelectorAll(".plot").forEach((plot) => Plotly.purge(plot));
    holder.replaceChildren();
    section.hidden = !waiting.length;
    // Sections of few charts share a line.
    const basis = waiting.some(isTall) ? "100%" : `${452 * Math.min(waiting.length, CARDS_AT_ONCE) - 12}px`;
    section.style.flex = `${waiting.length} 1 ${basis}`;
    more.onclick = () => {
      waiting.splice(0, CARDS_AT_ONCE).forEach((card) => drawCard(holder, card));
      more.hidden = !waiting.length;
      more.textContent = `Show more (${waiting.length} left)`;
    };
    more.onclick();
  });
}

const table = { sorted: data.rows, shown: [], page: 0 };
const collator = new Intl.Collator("en", { numeric: true });

function sortBy(heading, column) {
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  heading.parentElement.querySelectorAll("th").forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  table.sorted = [...data.rows].sort((a, b) => {
    const [first, second] = [a.cells[column], b.cells[column]];
    if (!first || !second) return !first - !second; // Empty cells go last either way.
    const isNumber = a.order[column] !== null && b.order[column] !== null;
    return direction * (isNumber ? a.order[column] - b.order[column] : collator.compare(first, second));
  });
  filterRows();
}

function filterRows() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  table.shown = table.sorted.filter((row) => {
    row.words ??= [...row.cells, ...Object.values(row.facets), row.cause, row.warnings].join(" ").toLowerCase();
    return passes(row, ROW_FACETS) && words.every((word) => row.words.includes(word));
  });
  showPage(0);
}

function showPage(page) {
  table.page = page;
  const first = page * PAGE_ROWS;
  const rows = table.shown.slice(first, first + PAGE_ROWS);
  const body = document.querySelector("#rows tbody");
  body.replaceChildren();
  for (const row of rows) {
    const line = add(body, "tr", "", `figures ${row.tone}`);
    row.cells.forEach((cell, column) => add(line, "td", cell, data.columns[column].isNumber ? "number" : ""));
    const about = Object.assign(add(add(body, "tr", "", `about ${row.tone}`), "td"), { colSpan: row.cells.length });
    for (const text of [row.cause, row.warnings, ...row.files].filter(Boolean)) add(about, "div", text);
    add(add(about, "div"), "code", row.command);
  }
  const [from, to, all] = [first + 1, first + rows.length, table.shown.length].map((n) => n.toLocaleString("en"));
  byId("count").textContent = rows.length ? `${from} to ${to} of ${all}` : "No row matches.";
  byId("previous").disabled = !page;
  byId("next").disabled = first + PAGE_ROWS >= table.shown.length;
  byId("previous").hidden = byId("next").hidden = table.shown.length <= PAGE_ROWS;
}

for (const facet of ROW_FACETS) {
  const values = [...new Set(data.rows.map((row) => row.facets[facet]))].filter(Boolean);
  for (const value of values) add(byId(facet), "option", value).value = value;
  byId(facet).onchange = () => {
    filterRows();
    if (CHART_FACETS.includes(facet)) showCharts();
  };
}
data.columns.forEach(({ heading, isNumber }, column) => {
  const cell = add(document.querySelector("#rows thead tr"), "th", "", isNumber ? "number" : "");
  add(cell, "button", heading).onclick = () => sortBy(cell, column);
});
byId("search").oninput = filterRows;
byId("previous").onclick = () => showPage(table.page - 1);
byId("next").onclick = () => showPage(table.page + 1);
filterRows();
showCharts();
