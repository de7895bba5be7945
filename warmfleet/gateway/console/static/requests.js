// Shows recent requests as a table, and one request's timeline in a dialog.

import { bar, byId, el, empty, facts, fill, legend, name, state } from "./dom.js";
import { swatch, table, tenantName } from "./dom.js";
import { NONE, clock, count, duration, hitRate, outcomeBar, outcomeLegend } from "./format.js";
import { percent } from "./format.js";

// Each phase's label and color.
const PHASES = {
  gateway_queue: ["Gateway’s queue", "queue"],
  tokenize: ["Tokenising", "tokenize"],
  placement: ["Placement", "placement"],
  worker_queue: ["Worker’s queue", "queue"],
  fetch_host: ["Fetch from host memory", "fetch"],
  fetch_peer: ["Fetch from a peer", "fetch"],
  fetch_disk: ["Fetch from disk", "fetch"],
  prefill: ["Prefill", "prefill"],
  decode: ["Decoding", "decode"],
  failover: ["Failover", "failover"],
  waiting: ["Waiting", "queue"],
};
const COLORS = ["queue", "tokenize", "placement", "fetch", "prefill", "decode", "failover"];
const TONES = { completed: "good", cancelled: "faint" };
const MIN_SHARE = 0.004; // of a bar, so that the shortest phase can still be seen

const labelOf = (phase) => PHASES[phase.name][0];
const colorOf = (phase) => PHASES[phase.name][1];
const outcomeOf = (request) => state(request.outcome, TONES[request.outcome] ?? "bad");

function phaseBar(request, fullS) {
  const parts = request.phases.map((phase) => ({
    share: phase.duration_s / fullS,
    color: colorOf(phase),
    title: `${labelOf(phase)}: ${duration(phase.duration_s)}`,
  }));
  return bar(parts, parts.map((part) => part.title).join(", "));
}

function opener(request) {
  const button = el("button", "id", name(request.request_id));
  button.type = "button";
  button.ariaHasPopup = "dialog";
  button.addEventListener("click", () => openTimeline(request));
  return button;
}

/** Says whether new rows would pull the table from under someone who is using it by keyboard. */
export function isInUse() {
  return byId("timeline").open || byId("requests").querySelector(":focus-visible") !== null;
}

export function showNoRequests(reason) {
  fill("requests", empty(reason));
  fill("phase-legend");
}

export function showRequests(requests) {
  const longestS = Math.max(...requests.map((request) => request.duration_s));
  const columns = [
    ["Arrived", "", (request) => clock(request.arrived_unix_s)],
    ["Request", "", opener],
    ["Tenant", "", (request) => tenantName(request.tenant)],
    ["Outcome", "", outcomeOf],
    ["Prompt", "number", (request) => count(request.prompt_tokens)],
    ["Hit rate", "number", (request) => percent(hitRate(request.cache_report))],
    ["Output", "number", (request) => count(request.generated_tokens)],
    ["First token", "number", (request) => duration(request.ttft_s)],
    ["Total", "number", (request) => duration(request.duration_s)],
    ["Timeline", "wide", (request) => phaseBar(request, longestS)],
  ];
  fill("requests", table(columns, requests));
  fill("phase-legend", legend(COLORS.map((color) => ({ color, label: color }))));
}

function openTimeline(request) {
  const fall = (phase) =>
    bar([
      { share: Math.min(phase.start_s / request.duration_s, 1 - MIN_SHARE) },
      { share: Math.max(phase.duration_s / request.duration_s, MIN_SHARE), color: colorOf(phase) },
    ]);
  const columns = [
    ["Phase", "", (phase) => [swatch(colorOf(phase)), labelOf(phase)]],
    ["Took", "number", (phase) => duration(phase.duration_s)],
    ["When", "wide", fall],
    ["Worker", "number", (phase) => String(phase.worker ?? NONE)],
    ["Why", "", (phase) => el("span", "faint wraps", phase.detail)],
  ];
  const report = request.cache_report;
  fill("timeline-title", "Request ", el("bdi", "", request.request_id));
  fill(
    "timeline-body",
    facts({
      Outcome: outcomeOf(request),
      Model: name(request.model),
      Tenant: tenantName(request.tenant),
      "First token": duration(request.ttft_s),
      Total: duration(request.duration_s),
      Prompt: count(request.prompt_tokens),
      Output: count(request.generated_tokens),
      Preemptions: count(request.num_preemptions),
      Failovers: count(request.num_failovers),
    }),
    table(columns, request.phases),
    report && [outcomeBar(report), outcomeLegend(report)],
    request.trace_id && el("p", "caption", "Trace ", el("code", "", request.trace_id)),
  );
  byId("timeline").showModal();
}
