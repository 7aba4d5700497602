"use strict";
// Users' text reaches Plotly only after it was escaped.
const charts = JSON.parse(document.getElementById("data").textContent);
const LABEL_HEIGHT = 17;
const LABEL_DISTANCES = [34, 52, 72, 96, 124, 156, 190];
const LABEL_DIRECTIONS = 16;

function draw(name) {
  const plot = document.querySelector(`#${name} .plot`);
  const isNarrow = plot.clientWidth < 600;
  const layout = {
    showlegend: false,
    margin: { l: 10, r: 10, t: 10, b: 16 },
    font: { family: "system-ui, sans-serif", size: 12 },
    hovermode: "closest",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    ...charts[name].layout,
  };
  plot.style.height = `${layout.height}px`;
  const buttons = [["toImage", "autoScale2d", "resetScale2d"]];
  const config = { responsive: true, displaylogo: false, modeBarButtons: buttons, displayModeBar: isNarrow ? false : "hover" };
  return Plotly.newPlot(plot, charts[name].traces, layout, config);
}

function overlaps(a, b) {
  return Math.abs(a.x - b.x) < (a.width + b.width) / 2 && Math.abs(a.y - b.y) < (a.height + b.height) / 2;
}

// Moves each label to the nearest place within the plot where it hides no other label and the fewest points and ceilings.
function placeLabels(plot) {
  const area = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const fraction = (value, [low, high]) => (value - low) / (high - low);
  const pixels = (x, y) => ({
    x: area.width * fraction(x, plot.layout.xaxis.range),
    y: area.height * (1 - fraction(y, plot.layout.yaxis.range)),
  });
  const points = plot.data
    .filter((trace) => trace.mode === "markers")
    .flatMap(({ x, y, marker }) =>
      marker.size.map((size, i) => ({ ...pixels(Math.log10(x[i]), Math.log10(y[i])), width: size, height: size })),
    );
  const roofs = plot.data
    .filter((trace) => trace.mode === "lines")
    .map(({ y }) => ({ x: 0, y: pixels(0, Math.log10(y.at(-1))).y, width: Infinity, height: 1 }));
  const labels = [];
  const changes = {};
  plot.layout.annotations.forEach((annotation, index) => {
    const drawn = plot.querySelector(`.annotation[data-index="${index}"] .bg`);
    if (!drawn) return; // Its point is outside the zoomed view.
    const anchor = pixels(annotation.x, annotation.y);
    const width = drawn.getBoundingClientRect().width;
    const candidates = LABEL_DISTANCES.flatMap((distance) =>
      Array.from({ length: LABEL_DIRECTIONS }, (_, turn) => {
        const angle = (2 * Math.PI * turn) / LABEL_DIRECTIONS;
        const x = anchor.x + Math.cos(angle) * (distance + width / 2);
        const y = anchor.y + Math.sin(angle) * distance;
        const box = { x, y, width: width + 6, height: LABEL_HEIGHT + 4 };
        const isOutside = x < width / 2 || x > area.width - width / 2 || y < LABEL_HEIGHT || y > area.height - LABEL_HEIGHT;
        const hidden = (boxes) => boxes.filter((other) => overlaps(box, other)).length;
        return { ...box, cost: 1e4 * (isOutside + hidden(labels)) + 60 * hidden(points) + 40 * hidden(roofs) + distance };
      }),
    );
    const best = candidates.reduce((a, b) => (b.cost < a.cost ? b : a));
    labels.push(best);
    changes[`annotations[${index}].ax`] = best.x - anchor.x;
    changes[`annotations[${index}].ay`] = best.y - anchor.y;
  });
  return Plotly.relayout(plot, changes);
}

async function drawAll() {
  if (charts.timeline) await draw("timeline");
  if (!charts.roofline) return;
  const plot = await draw("roofline");
  await placeLabels(plot);
  plot.on("plotly_relayout", (changes) => {
    if (Object.keys(changes).some((key) => !key.startsWith("annotations"))) placeLabels(plot);
  });
}

for (const button of document.querySelectorAll("button.more")) {
  button.onclick = () => {
    button.previousElementSibling.querySelectorAll("tr[hidden]").forEach((row) => (row.hidden = false));
    button.hidden = true;
  };
}
const drawing = drawAll();
