// Makes the contents' links, the tables and the charts respond. `Plot.to_json` in figures/plots.py gives a chart's data.

// MLflow shows the page in a sandboxed frame, in which a link to a fragment goes nowhere.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    if (window === window.top) return;
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
  });
}

// A heading sorts its table upwards, then downwards, and then restores the first order.
for (const table of document.querySelectorAll("table")) {
  const rows = [...table.tBodies[0].rows];
  const headings = [...table.tHead.rows[0].cells];
  for (const heading of headings) {
    heading.addEventListener("click", () => {
      const was = heading.getAttribute("aria-sort");
      const order = { null: "ascending", ascending: "descending" }[was];
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      if (order) heading.setAttribute("aria-sort", order);
      table.classList.toggle("sorted", Boolean(order));
      table.tBodies[0].append(...(order ? sorted(rows, heading, order === "ascending" ? 1 : -1) : rows));
    });
  }
}

function sorted(rows, heading, sign) {
  const cell = (row) => row.cells[heading.cellIndex];
  if (!heading.classList.contains("number")) {
    const { compare } = new Intl.Collator("en", { numeric: true });
    return rows.toSorted((a, b) => sign * compare(cell(a).textContent, cell(b).textContent));
  }
  const known = rows.filter((row) => "value" in cell(row).dataset);
  known.sort((a, b) => sign * (cell(a).dataset.value - cell(b).dataset.value));
  return [...known, ...rows.filter((row) => !known.includes(row))];
}

// Plotly's names for matplotlib's markers.
const SYMBOLS = {
  o: "circle", ".": "circle", s: "square", D: "diamond", d: "diamond-tall", p: "pentagon", h: "hexagon", H: "hexagon2",
  "^": "triangle-up", v: "triangle-down", "<": "triangle-left", ">": "triangle-right", "*": "star", P: "cross", X: "x",
  x: "x-thin", "+": "cross-thin", 1: "y-down", 2: "y-up", 3: "y-left", 4: "y-right",
};
const CONFIG = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  doubleClick: "autosize",
  modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "autoScale2d"]],
};

// Plotly reads tags in any text that it draws.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

class Chart {
  constructor(figure) {
    this.id = figure.id;
    this.plots = JSON.parse(figure.querySelector("script").textContent);
    this.controls = add(figure, "div", { className: "controls" });
    this.area = add(figure, "div");
    figure.prepend(this.controls, this.area);
    // The labels that the reader has shown or hidden. They stay so when the axes change.
    this.visible = new Map();
    if (this.plots.length > 1) {
      const menu = add(this.controls, "select", { ariaLabel: "What to show" });
      this.plots.forEach((plot) => add(menu, "option", { textContent: [plot.heading, plot.title].filter(Boolean).join(": ") }));
      menu.addEventListener("change", () => this.choose(this.plots[menu.selectedIndex]));
    }
    this.switches = add(this.controls, "span", { className: "controls" });
  }

  async start() {
    await this.choose(this.plots[0]);
    this.area.on("plotly_restyle", () => this.area.data.forEach((trace) => this.visible.set(trace.legendgroup, trace.visible)));
  }

  choose(plot) {
    this.plot = plot;
    this.axis = plot.axes.find((axis) => axis.key === (this.axis?.key ?? plot.against)) ?? plot.axes[0];
    this.switches.replaceChildren();
    const control = (text, properties, change) => {
      const label = add(this.switches, "label");
      const input = add(label, "input", properties);
      label.append(text);
      input.addEventListener("change", () => (change?.(), this.draw()));
      return input;
    };
    if (plot.axes.length > 1) {
      for (const axis of plot.axes) {
        control(axis.title, { type: "radio", name: this.id, checked: axis === this.axis }, () => {
          this.axis = axis;
          this.logX.checked = axis.log;
        });
      }
    }
    this.logX = control("log x", { type: "checkbox", checked: this.axis.log });
    this.logY = control("log y", { type: "checkbox", checked: plot.log });
    return this.draw();
  }

  async draw() {
    const { plot, axis, logX, logY } = this;
    const everywhere = plot.series.flatMap((series) => series.xs[axis.key] ?? []).filter((x) => x > 0 || !logX.checked);
    const ends = [everywhere.reduce((a, b) => Math.min(a, b), Infinity), everywhere.reduce((a, b) => Math.max(a, b), -Infinity)];
    const named = new Set();
    const traces = plot.series.flatMap((series) => {
      // A control is a level line, and so is a method that took a whole stream in one step.
      const isLevel = series.y.length === 1 && (axis.key === "steps" || !series.xs[axis.key]);
      const x = isLevel ? ends : series.xs[axis.key];
      const [y, error] = [series.y, series.error].map((values) => (isLevel ? [values[0], values[0]] : values));
      if (!x) return [];
      const visible = this.visible.get(series.label) ?? (series.minor ? "legendonly" : true);
      const shared = { legendgroup: series.label, visible };
      const { color, marker, linestyle, drawstyle, markerfacecolor } = series.style;
      const joined = linestyle !== "none";
      const dash = Array.isArray(linestyle) ? linestyle[1].map((length) => `${2 * length}px`).join() : "solid";
      const line = {
        ...shared, x, y,
        name: plain(series.label),
        showlegend: Boolean(series.label) && !named.has(series.label),
        mode: joined ? (marker && !isLevel ? "lines+markers" : "lines") : "markers",
        line: { color, dash, width: marker || !linestyle ? 2 : 1.3, shape: drawstyle ? "hv" : "linear" },
        marker: {
          color: markerfacecolor ?? color,
          line: { color, width: 1 },
          symbol: SYMBOLS[marker],
          size: joined ? 7 : 3,
          maxdisplayed: joined && x.length > 8 ? 5 : 0,
        },
        text: error.map((value) => (value ? ` ± ${Number(value.toPrecision(2))}` : "")),
        hovertemplate: `%{fullData.name}<br>%{y:.4~g}%{text}${isLevel ? "" : " at %{x:.4~g}"}<extra></extra>`,
      };
      named.add(series.label);
      if (isLevel || !error.some(Boolean)) return [line];
      const edge = { ...shared, x, mode: "lines", line: { width: 0 }, showlegend: false, hoverinfo: "skip" };
      return [{ ...edge, y: series.low }, { ...edge, y: series.high, fill: "tonexty", fillcolor: `${color}26` }, line];
    });

    const scale = (title, log) => ({
      title: { text: plain(title), standoff: 8 }, type: log ? "log" : "linear", tickformat: ".6~g", nticks: log ? 5 : 0,
      automargin: true, zeroline: false, showline: true, ticks: "outside", gridcolor: "#eee",
    });
    const counts = ["steps", "trials"].includes(axis.key);
    const [low, high] = plot.limits ?? [];
    const layout = {
      height: this.area.layout?.height ?? 360,
      margin: { l: 50, r: 10, t: 24, b: 40 },
      font: { family: "system-ui, sans-serif", size: 12 },
      xaxis: { ...scale(axis.title, logX.checked), dtick: counts && ends[1] < 8 && !logX.checked ? 1 : undefined },
      yaxis: { ...scale(plot.title, logY.checked), autorangeoptions: { clipmin: low, clipmax: high } },
      showlegend: true,
      legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", x: 0, tracegroupgap: 0, maxheight: 0.8 },
      hovermode: "closest",
      hoverdistance: 60,
      // A finger must still scroll the page. The chart's own buttons zoom.
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    };
    await Plotly.react(this.area, traces, layout, CONFIG);
    // The chart grows by its legend, so that the curves keep their height.
    const height = 320 + Math.ceil(this.area.querySelector(".legend .scrollbox")?.getBBox().height ?? 0);
    this.area.style.height = `${height}px`;
    if (height !== layout.height) await Plotly.relayout(this.area, { height });
  }
}

const packed = Uint8Array.from(atob(document.getElementById("plotly").textContent), (byte) => byte.charCodeAt(0));
const unpacked = new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip")));
add(document.head, "script", { textContent: await unpacked.text() });
for (const figure of document.querySelectorAll(".chart")) {
  await new Chart(figure).start();
  await new Promise((resolve) => setTimeout(resolve)); // so that a long page scrolls while its charts are drawn
}
