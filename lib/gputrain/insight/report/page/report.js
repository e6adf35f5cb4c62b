// Draws the page of `gputrain report`. Whatever comes from a run goes in as text, never as markup.
"use strict";

const runs = JSON.parse(document.getElementById("runs").textContent);
const sweeps = JSON.parse(document.getElementById("sweeps").textContent);
const fits = runs.flatMap((run) => run.fits);
const COLOURS = ["#2a6fdb", "#e0701a", "#1d9a6c", "#b03fb5", "#c9334b", "#0e98a8", "#8a6d1d", "#596175"];
const DASHES = ["solid", "dash", "dot", "dashdot"];
const colourOf = (index) => COLOURS[index % COLOURS.length];

// Each chart takes the metrics that match. Those that none takes get a chart of their own.
const CHARTS = [
  { title: "Loss", metrics: /^(val_)?loss$/ },
  { title: "Validation accuracy (%)", metrics: /^val_accuracy$/, scale: 100 },
  { title: "Throughput (samples/s)", metrics: /^samples_per_second$/, fromZero: true },
  { title: "GPU utilization (%)", metrics: /^gpu\d+_utilization$/, fromZero: true },
  { title: "GPU memory (GB)", metrics: /^gpu\d+_memory_bytes$/, scale: 1e-9, fromZero: true },
  { title: "GPU temperature (°C)", metrics: /^gpu\d+_celsius$/ },
  { title: "GPU power (W)", metrics: /^gpu\d+_watts$/, fromZero: true },
  { title: "Parts of a step (ms)", metrics: /^(data|compute|communication)_seconds$/, scale: 1000, fromZero: true },
  { title: "Learning rate", metrics: /^lr$/, fromZero: true },
];
const NOT_CHARTED = /^(epoch|step_seconds|val_samples|val_seconds)$/;

// Plotly reads a few HTML tags in its labels.
const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function addSection(title, wide) {
  const section = add(document.querySelector("main"), "section");
  section.classList.toggle("wide", wide);
  add(section, "h2", title);
  return section;
}

// `linesOf` gives a run's [label, value] pairs. The table has a row for each label and a column for each run.
function addComparison(title, compared, linesOf, keep = () => true) {
  const columns = compared.map((run) => new Map(linesOf(run)));
  const labels = [...new Set(columns.flatMap((column) => [...column.keys()]))];
  const rows = labels.map((name) => [name, columns.map((column) => column.get(name) ?? "")]).filter(([, values]) => keep(values));
  if (rows.length === 0) return;
  const table = add(addSection(title, true), "table");
  table.className = "by-run";
  if (compared.length > 1) {
    const head = add(table, "tr");
    add(head, "th");
    compared.forEach((run, index) => (add(head, "th", run.name).style.color = colourOf(index)));
  }
  for (const [name, values] of rows) {
    const row = add(table, "tr");
    add(row, "th", name);
    for (const value of values) add(row, "td", value);
  }
}

function addSweep({ name, table: rows }) {
  const table = add(addSection(`Sweep ${name}`, true), "table");
  rows.forEach((cells, index) => {
    const row = add(table, "tr");
    for (const text of cells) add(row, index === 0 ? "th" : "td", text);
  });
}

const plots = [];
function addPlot(section, traces, layout) {
  const legend = { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" };
  plots.push([add(section, "div"), traces, { height: 250, margin: { l: 48, r: 8, t: 8, b: 38 }, font: { size: 11 }, legend, ...layout }]);
}

function addChart({ title, names, scale = 1, fromZero = false }) {
  const traces = [];
  fits.forEach((fit, fitIndex) => {
    names.filter((name) => Object.hasOwn(fit.series, name)).forEach((name, nameIndex) => {
      const { step, mean, low, high } = fit.series[name];
      const color = colourOf(fits.length > 1 ? fitIndex : nameIndex);
      const words = [fits.length > 1 && fit.name, (names.length > 1 || fits.length === 1) && name.replace(/_(seconds|utilization|memory_bytes|celsius|watts)$/, "")];
      const scaled = (values) => values.map((value) => value * scale);
      const shared = { legendgroup: `${fitIndex} ${name}`, x: step, mode: "lines" };
      if (low) {
        const band = { ...shared, line: { width: 0 }, showlegend: false, hoverinfo: "skip" };
        traces.push({ ...band, y: scaled(low) }, { ...band, y: scaled(high), fill: "tonexty", fillcolor: color + "26" });
      }
      const dash = fits.length > 1 ? DASHES[nameIndex % DASHES.length] : "solid";
      traces.push({ ...shared, y: scaled(mean), name: label(words.filter(Boolean).join(" ")), mode: step.length < 30 ? "lines+markers" : "lines", line: { color, width: 1.5, dash } });
    });
  });
  const yaxis = { rangemode: fromZero ? "tozero" : "normal", automargin: true, exponentformat: "e" };
  if (traces.length > 0) addPlot(addSection(title, false), traces, { xaxis: { title: { text: "step" } }, yaxis });
}

function addCharts() {
  const names = [...new Set(fits.flatMap((fit) => Object.keys(fit.series)))];
  for (const chart of CHARTS) addChart({ ...chart, names: names.filter((name) => chart.metrics.test(name)) });
  // A metric shares its chart with its value on the validation data.
  const others = names.filter((name) => !NOT_CHARTED.test(name) && !CHARTS.some((chart) => chart.metrics.test(name)));
  for (const stem of new Set(others.map((name) => name.replace(/^val_/, "")))) {
    const pair = others.filter((name) => name.replace(/^val_/, "") === stem);
    addChart({ title: pair.length > 1 ? stem : pair[0], names: pair });
  }
}

function addEvaluation(run, { classes, class_accuracy, class_samples, confusion_matrix, data, weights, date }) {
  const subject = `${runs.length > 1 ? run.name + ", " : ""}${weights} on ${data}`;
  // Positions stand in for the names, which Plotly would otherwise read as numbers or dates.
  const places = classes.map((_, index) => index);
  const names = classes.map(label);
  const ticks = classes.length <= 50 ? { tickvals: places, ticktext: names } : { showticklabels: false, ticks: "" };
  const axis = (text) => ({ ...ticks, title: { text }, automargin: true, zeroline: false, showgrid: false });
  const bars = {
    type: "bar",
    x: places,
    y: class_accuracy.map((share) => (share === null ? null : 100 * share)),
    hovertext: names.map((name, index) => `${name}, ${class_samples[index]} images`),
    hoverinfo: "y+text",
    marker: { color: COLOURS[0] },
  };
  const section = addSection(`Accuracy of each class (%): ${subject}`, true);
  add(section, "p", `Evaluated at ${date}.`);
  addPlot(section, [bars], { xaxis: axis("class"), yaxis: { range: [0, 100] } });
  if (!confusion_matrix) return;
  // The colour is the share of the row, so that a small class shows as clearly as a large one.
  const matrix = {
    type: "heatmap",
    z: confusion_matrix.map((row, index) => row.map((count) => count / Math.max(class_samples[index], 1))),
    text: confusion_matrix,
    texttemplate: classes.length <= 25 ? "%{text}" : "",
    hovertext: confusion_matrix.map((row, truth) => row.map((count, guess) => (count ? `${count} of ${names[truth]} taken for ${names[guess]}` : ""))),
    hovertemplate: "%{hovertext}<extra></extra>",
    zmin: 0,
    zmax: 1,
    colorscale: [[0, "#fff"], [1, COLOURS[0]]],
    colorbar: { tickformat: ".0%" },
  };
  const layout = { height: Math.min(200 + 28 * classes.length, 900), xaxis: axis("predicted class"), yaxis: { ...axis("true class"), autorange: "reversed" } };
  addPlot(addSection(`Confusion matrix: ${subject}`, true), [matrix], layout);
}

const barsByRun = () => ({
  height: 80 + 30 * runs.length,
  yaxis: { tickvals: runs.map((_, index) => index), ticktext: runs.map((run) => label(run.name) + " "), range: [runs.length - 0.5, -0.5], automargin: true, zeroline: false, showgrid: false },
});

function addTimeSpent() {
  const longest = Math.max(...runs.map((run) => run.figures.seconds ?? 0));
  if (longest === 0) return;
  const [unit, seconds] = longest > 7200 ? ["hours", 3600] : longest > 180 ? ["minutes", 60] : ["seconds", 1];
  const parts = [
    ["compute", "compute", COLOURS[0]],
    ["data", "waiting for data", COLOURS[1]],
    ["communication", "communication", COLOURS[2]],
    ["evaluation", "evaluation", COLOURS[3]],
    ["other", "start-up, saves, lost steps and all else", "#b4bac7"],
  ];
  const traces = parts.map(([part, name, color]) => (
    { type: "bar", orientation: "h", name, marker: { color }, hoverinfo: "x+name", x: runs.map((run) => (run.figures.time_spent?.[part] ?? 0) / seconds) }));
  addPlot(addSection("Where the time went", true), traces, { ...barsByRun(), barmode: "stack", xaxis: { title: { text: unit } } });
}

function addAttempts() {
  const attempts = runs.flatMap((run, index) => run.attempts.map((attempt) => ({ ...attempt, index })));
  if (attempts.length === 0) return;
  // Plotly knows no time zones, so it is given the reader's own clock time.
  const clock = (time) => new Date((time - new Date(time * 1000).getTimezoneOffset() * 60) * 1000).toISOString().slice(0, 23).replace("T", " ");
  const colour = ({ exit_code, reason }) => (exit_code === 0 ? COLOURS[2] : exit_code === 75 ? COLOURS[1] : reason === "still running" ? COLOURS[0] : COLOURS[4]);
  const section = addSection("Attempts and interruptions", true);
  const bars = {
    type: "bar",
    orientation: "h",
    y: attempts.map((attempt) => attempt.index),
    base: attempts.map((attempt) => clock(attempt.started)),
    x: attempts.map((attempt) => (attempt.ended - attempt.started) * 1000),
    hovertext: attempts.map((attempt) => label(attempt.reason || "finished")),
    hoverinfo: "text",
    marker: { color: attempts.map(colour), line: { color: "#fff", width: 1 } },
  };
  addPlot(section, [bars], { ...barsByRun(), barmode: "overlay", xaxis: { type: "date" } });
  const table = add(section, "table");
  const head = add(table, "tr");
  for (const name of ["run", "started", "ended", "job", "from step", "outcome"]) add(head, "th", name);
  for (const attempt of attempts) {
    const row = add(table, "tr");
    for (const text of [runs[attempt.index].name, clock(attempt.started).slice(0, 19), clock(attempt.ended).slice(0, 19), attempt.job_id, attempt.from_step]) add(row, "td", text);
    add(row, "td", attempt.reason || "finished").style.color = colour(attempt);
  }
}

document.title = document.querySelector("h1").textContent = runs.length > 1 ? `${runs.length} runs compared` : runs[0].name;
sweeps.forEach(addSweep);
addComparison("Summary", runs, (run) => run.summary);
addCharts();
for (const run of runs) for (const evaluation of run.evaluations) addEvaluation(run, evaluation);
addTimeSpent();
addAttempts();
addComparison("Origin", runs, (run) => run.origin, (values) => values.some(Boolean));
addComparison(fits.length > 1 ? "Settings that differ" : "Settings", fits, (fit) => Object.entries(fit.settings),
  (values) => (fits.length > 1 ? new Set(values).size > 1 : values[0] !== ""));
// Only now that every section is in place are the widths known.
for (const plot of plots) Plotly.newPlot(...plot, { responsive: true, displayModeBar: false });
