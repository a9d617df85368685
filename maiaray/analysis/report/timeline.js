"use strict";

// The data has the finest bins. Each drawing merges those in sight into about this many.
const COLUMNS = 700;
const MOST_ROWS = 96;

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const pieces = [];
  for (const reader = stream.getReader(); ; ) {
    const { value, done } = await reader.read();
    if (done) break;
    pieces.push(value);
  }
  const whole = new Uint8Array(pieces.reduce((sum, piece) => sum + piece.length, 0));
  pieces.reduce((at, piece) => (whole.set(piece, at), at + piece.length), 0);
  return whole;
}

const plain = (text) =>
  text.replace(/&(lt|gt|amp|#37);/g, (_, name) => ({ lt: "<", gt: ">", amp: "&", "#37": "%" })[name]);

const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

// A heat map's settings that give each integer from 0 a colour of its own.
function categories(colours) {
  const count = colours.length;
  const colorscale = colours.flatMap((colour, i) => [[i / count, colour], [(i + 1) / count, colour]]);
  return { colorscale, zmin: -0.5, zmax: count - 0.5 };
}

class Timeline {
  constructor(data) {
    this.data = data;
    this.plot = document.getElementById("lanes");
    this.place = []; // Empty for the pod; then a chip, a cluster and a tile.
    this.times = [0, data.time_s];
    this.rowRange = null;
    // Pale, so that none is taken for a cause of the critical path.
    this.colours = data.labels.map((_, i) => `hsl(${(i * 137) % 360}, 55%, ${[80, 70, 87][i % 3]}%)`);
    this.lanes = data.lanes.map(([chip, level, unit, queue], index) => {
      const tiles = data.tiles_per_cluster[chip];
      const within = { device: [], cluster: [unit], tile: [Math.floor(unit / tiles), unit % tiles] };
      return { index, queue, place: [chip, ...within[level]] };
    });
    this.opened = new Set(this.lanes.map((lane) => lane.place[0]));
  }

  async start() {
    this.operations = await unpack(this.data.operations);
    if (this.lanes.length) this.busy = await unpack(this.data.busy);
    await this.open([]);
    this.plot.on("plotly_relayout", (change) => this.zoom(change));
    this.plot.on("plotly_click", ({ points: [point] }) => {
      const target = point.data.yaxis === "y" && this.rows[Math.round(point.y)]?.opens;
      if (target) this.open(target);
    });
  }

  open(place) {
    this.place = place;
    this.rowRange = null;
    this.rows = place.length ? this.engineRows() : this.chipRows();
    this.showLevels();
    this.showKey();
    return this.draw();
  }

  zoom(change) {
    if (!Object.keys(change).some((key) => /^[xy]axis/.test(key))) return;
    const whole = change["xaxis.autorange"];
    this.times = whole ? [0, this.data.time_s] : [...this.plot.layout.xaxis.range];
    this.rowRange = whole || change["yaxis.autorange"] ? null : [...this.plot.layout.yaxis.range];
    this.draw();
  }

  chipRows() {
    return this.data.chips.map((chip) => ({
      label: `chip ${chip}`,
      opens: this.opened.has(chip) && [chip],
    }));
  }

  // A level's own engines have a row each, and those below it one for each part and sort.
  engineRows() {
    const depth = this.place.length;
    const rows = new Map();
    for (const { index, queue, place } of this.lanes) {
      if (!this.place.every((each, i) => each === place[i])) continue;
      const below = place.length > depth;
      const part = below ? `${["", "cluster", "tile"][depth]} ${place[depth]}` : "";
      const sort = (place.length > depth + 1 ? "tiles' " : "") + queue.replace(/ \d+$/, "");
      const label = below ? `${part}: ${sort}` : queue;
      const opens = below && place.slice(0, depth + 1);
      if (!rows.has(label)) rows.set(label, { label, opens, lanes: [] });
      rows.get(label).lanes.push(index);
    }
    const order = new Intl.Collator("en", { numeric: true }).compare;
    return [...rows.values()].sort((a, b) => !b.opens - !a.opens || order(a.label, b.label));
  }

  showLevels() {
    const names = ["Pod", ...this.place.map((each, i) => `${["chip", "cluster", "tile"][i]} ${each}`)];
    const controls = names.map((textContent, depth) =>
      element("button", {
        textContent,
        disabled: depth === this.place.length,
        onclick: () => this.open(this.place.slice(0, depth)),
      }),
    );
    const targets = new Map(this.rows.filter((row) => row.opens).map((row) => [row.label.split(":")[0], row.opens]));
    if (targets.size) {
      const choice = element("select", { onchange: () => this.open(targets.get(choice.value)) });
      choice.append(...["Open…", ...targets.keys()].map((text) => new Option(text)));
      controls.push(choice);
    }
    document.getElementById("levels").replaceChildren(...(this.lanes.length ? controls : []));
  }

  showKey() {
    const line = (title, entries) => {
      const row = element("div");
      row.append(element("b", { textContent: title }));
      for (const [name, colour] of entries) {
        const entry = row.appendChild(element("span"));
        entry.appendChild(element("i")).style.background = colour;
        entry.append(plain(name));
      }
      return row;
    };
    const { causes, path_causes, labels } = this.data;
    const own = this.place.length
      ? line("Engines", [["idle", "#f4f6f8"], ["busy", "#4e9ad4"]])
      : line("Operations", labels.slice(0, 40).map((label, i) => [label, this.colours[i]]));
    const path = line("Critical path", causes.filter((_, i) => path_causes.includes(i)));
    document.getElementById("key").replaceChildren(path, own);
  }

  // Each column is a range of bins, with the one in its middle to stand for it.
  columns() {
    const { bins, time_s } = this.data;
    const first = Math.min(Math.max(Math.floor((this.times[0] / time_s) * bins), 0), bins - 1);
    const end = Math.max(Math.min(Math.ceil((this.times[1] / time_s) * bins), bins), first + 1);
    const step = Math.ceil((end - first) / COLUMNS);
    return Array.from({ length: Math.ceil((end - first) / step) }, (_, i) => {
      const from = first + i * step;
      const to = Math.min(from + step, bins);
      return { from, to, middle: (from + to) >> 1, time: ((from + step / 2) * time_s) / bins };
    });
  }

  operationAt(chipRow, column) {
    const code = this.operations[chipRow * this.data.bins + column.middle];
    return code ? code - 1 : null;
  }

  operationCells(shown, columns) {
    const z = shown.map((row) => columns.map((column) => this.operationAt(row, column)));
    const name = (code) => this.data.labels[code] ?? "idle";
    const text = z.map((codes, i) => codes.map((code) => `${this.rows[shown[i]].label}<br>${name(code)}`));
    return { z, text, ...categories(this.colours.length ? this.colours : ["#fff"]) };
  }

  engineCells(shown, columns) {
    const { bins, chips, labels } = this.data;
    const z = shown.map((row) =>
      columns.map(({ from, to }) => {
        const lanes = this.rows[row].lanes;
        let sum = 0;
        for (const lane of lanes) for (let bin = from; bin < to; bin++) sum += this.busy[lane * bins + bin];
        return sum / lanes.length / (to - from);
      }),
    );
    const chipRow = chips.indexOf(this.place[0]);
    const during = columns.map((column) => labels[this.operationAt(chipRow, column)] ?? "");
    const text = z.map((shares, i) =>
      shares.map((share, j) => `${this.rows[shown[i]].label}<br>${Math.round(share)}% busy<br>${during[j]}`),
    );
    return { z, text, zmin: 0, zmax: 100, colorscale: [[0, "#f4f6f8"], [0.01, "#e0ecf6"], [1, "#4e9ad4"]] };
  }

  pathLine(columns) {
    const { chips, path_chips, path_lanes } = this.data;
    const inside = this.place.length > 0;
    const rowOf = new Map(
      inside
        ? this.rows.flatMap((row, i) => row.lanes.map((lane) => [lane, i]))
        : chips.map((chip, i) => [chip, i]),
    );
    const half = columns.length > 1 ? (columns[1].time - columns[0].time) / 2 : 0;
    const [x, y] = [[], []];
    for (const { time, middle } of columns) {
      const row = rowOf.get((inside ? path_lanes : path_chips)[middle]) ?? null;
      if (row === y.at(-2)) {
        x[x.length - 2] = time + half;
      } else {
        x.push(time - half, time + half, null);
        y.push(row, row, null);
      }
    }
    return { type: "scatter", mode: "lines", x, y, line: { color: "#000", width: 3 }, hoverinfo: "skip" };
  }

  draw() {
    const { rows, data } = this;
    const columns = this.columns();
    const range = this.rowRange ?? [rows.length - 0.5, -0.5];
    const first = Math.max(Math.round(Math.min(...range)), 0);
    const count = Math.max(Math.min(Math.round(Math.max(...range)) + 1, rows.length) - first, 0);
    const stride = Math.ceil(count / MOST_ROWS) || 1;
    const shown = Array.from({ length: Math.ceil(count / stride) }, (_, i) => first + i * stride);
    const ticks = shown.filter((_, i) => i % Math.ceil(shown.length / 48) === 0);
    const x = columns.map((column) => column.time);
    const heat = { type: "heatmap", x, showscale: false, hovertemplate: "%{text}<br>at %{x}<extra></extra>" };
    const cells = this.place.length ? this.engineCells(shown, columns) : this.operationCells(shown, columns);
    const causes = columns.map((column) => data.path_causes[column.middle]);
    const path = {
      ...categories(data.causes.map(([, colour]) => colour)),
      z: [causes],
      text: [causes.map((cause) => data.causes[cause][0])],
      yaxis: "y2",
    };
    const lanesHeight = Math.min(Math.max(rows.length * 16, Math.min(rows.length * 30, 240), 40), 720);
    const strip = 24 / (lanesHeight + 30);
    const height = lanesHeight + 94;
    this.plot.style.height = `${height}px`;
    const bare = { showgrid: false, zeroline: false, automargin: true, ticks: "" };
    const lanes = { ...heat, ...cells, y: shown, yaxis: "y", ygap: shown.length > 64 ? 0 : 1 };
    return draw(this.plot, [lanes, { ...heat, ...path }, this.pathLine(columns)], {
      height,
      showlegend: false,
      xaxis: { ...bare, range: [...this.times], ticksuffix: "s", tickformat: "~s", hoverformat: ".5~s", ticks: "outside" },
      yaxis: { ...bare, range: [...range], domain: [0, 1 - 1.25 * strip], tickvals: ticks, ticktext: ticks.map((row) => rows[row].label) },
      yaxis2: { ...bare, domain: [1 - strip, 1], fixedrange: true, tickvals: [0], ticktext: ["critical path"] },
    });
  }
}
