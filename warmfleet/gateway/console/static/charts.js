// Draws the two charts with Plotly. It reads markup in labels, so it gets no name that a user chose.

import { byId, el, empty, fill } from "./dom.js";
import { OUTCOMES, hitRate, numTokens, outcomeLegend, outcomesIn, percent } from "./format.js";

const CONFIG = { displayModeBar: false, responsive: true };
const STEPS_A_TICK = 12; // which is whole minutes for every period

let library = null;

/** Loads Plotly once. It is large, so the rest of the page does not wait for it. */
function loadPlotly() {
  library ??= new Promise((resolve, reject) => {
    const script = el("script");
    script.src = new URL("plotly.min.js", import.meta.url);
    script.onload = () => resolve(window.Plotly);
    script.onerror = () => {
      library = null;
      script.remove();
      reject(new Error("The chart library could not be loaded."));
    };
    document.head.append(script);
  });
  return library;
}

const color = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function layout(xaxis, yaxis, more = {}) {
  const axis = { fixedrange: true, zeroline: false, gridcolor: color("track"), automargin: true };
  return {
    margin: { l: 40, r: 8, t: 6, b: 24 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: color("faint") },
    hoverlabel: { bgcolor: color("card"), bordercolor: color("line"), font: { color: color("text") } },
    showlegend: false,
    xaxis: { ...axis, showgrid: false, ticklabelstandoff: 4, ...xaxis },
    yaxis: { ...axis, ticklabelstandoff: 6, ...yaxis },
    ...more,
  };
}

/** Shows a chart, with `below` under it, and `description` for those who cannot see it. */
async function draw(id, traces, chartLayout, description, below) {
  const chart = byId(`${id}-chart`);
  chart.hidden = false;
  chart.ariaLabel = description;
  fill(id, below);
  try {
    const plotly = await loadPlotly();
    if (!chart.hidden) await plotly.react(chart, traces, chartLayout, CONFIG);
  } catch (error) {
    chart.hidden = true;
    fill(id, empty(`${error.message} ${description}`), below);
  }
}

function drawNothing(id, reason) {
  byId(`${id}-chart`).hidden = true;
  fill(id, empty(reason));
}

export function drawHistory({ activity, total, unavailable }) {
  if (!activity) return drawNothing("history", unavailable.activity);
  if (!numTokens(total.prompt_tokens)) {
    return drawNothing("history", "No prompt in this period. Send one, or choose a longer period.");
  }
  const { periods, step_s: stepS, start_unix_s: startS } = activity;
  const times = periods.map((_, index) => new Date((startS + index * stepS) * 1000));
  const traces = outcomesIn(total.prompt_tokens).map((outcome) => ({
    type: "bar",
    name: OUTCOMES[outcome],
    x: times,
    y: periods.map((period) => period.prompt_tokens[outcome] / stepS),
    marker: { color: color(outcome), line: { width: 0 } },
    hovertemplate: "%{y:,.1f}",
  }));
  const tickMs = STEPS_A_TICK * stepS * 1000;
  const chartLayout = layout(
    { type: "date", dtick: tickMs, tickformat: "%H:%M", hoverformat: "%H:%M:%S", showspikes: false },
    { tickformat: "~s", nticks: 6 },
    { barmode: "stack", bargap: 0.18, hovermode: "x unified" },
  );
  const rates = periods.map((period) => hitRate(period.prompt_tokens)).filter((r) => r !== null);
  const description = `The hit rate went from ${percent(rates[0])} to ${percent(rates.at(-1))}.`;
  return draw("history", traces, chartLayout, description, outcomeLegend(total.prompt_tokens));
}

export function drawCurve({ curve }) {
  if (!curve.length) return drawNothing("curve", "The controller has not seen enough prompts yet.");
  const isPresent = curve.map((point) => point.scale === 1);
  const trace = {
    type: "scatter",
    mode: "lines+markers+text",
    x: curve.map((point) => (point.scale === 1 ? "1× (now)" : `${point.scale}×`)),
    y: curve.map((point) => point.hit_rate),
    text: curve.map((point) => `${Math.round(point.hit_rate * 100)}%`),
    textposition: "top center",
    textfont: { color: color("text") },
    cliponaxis: false,
    line: { color: color("hit_local"), width: 2 },
    marker: {
      size: isPresent.map((present) => (present ? 11 : 7)),
      color: isPresent.map((present) => color(present ? "accent" : "hit_local")),
      opacity: 1,
    },
    hoverinfo: "skip",
  };
  const chartLayout = layout({ type: "category" }, { range: [0, 1.1], dtick: 0.25, tickformat: ".0%" });
  const points = curve.map((point) => `${percent(point.hit_rate)} at ${point.scale} times`);
  const caption = el("p", "caption", "The hit rate of an LRU cache of each size, on this traffic.");
  return draw("curve", [trace], chartLayout, `${points.join(", ")} the cache.`, caption);
}
