"use strict";

const report = JSON.parse(document.getElementById("data").textContent);

function draw(element, data, layout) {
  const usual = {
    colorway: report.palette,
    font: { family: "system-ui, sans-serif", size: 12, color: "#1f2d3d" },
    margin: { l: 50, r: 16, t: layout.title?.text ? 36 : 24, b: 40 },
    legend: { traceorder: "normal" },
    hovermode: "closest",
    hoverlabel: { namelength: -1 },
  };
  const title = { x: 0, font: { size: 13 }, ...layout.title };
  // Listed, so that no release of Plotly adds a button that uploads.
  const modeBarButtons = [["zoom2d", "pan2d", "autoScale2d", "toImage"]];
  const config = { responsive: true, displaylogo: false, showTips: false, modeBarButtons };
  return Plotly.react(element, data, { ...usual, ...layout, title }, config);
}

async function drawPage() {
  if (report.timeline) await new Timeline(report.timeline).start();
  for (const [name, figures] of Object.entries(report.figures)) {
    const elements = document.querySelectorAll(`#${name} .figure`);
    for (const [place, figure] of figures.entries()) {
      elements[place].style.height = `${figure.layout.height}px`;
      await draw(elements[place], figure.data, figure.layout);
    }
  }
  document.body.dataset.drawn = "yes";
}

drawPage();
