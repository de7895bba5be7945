// Writes numbers for people, and names the outcomes of prompt tokens.

import { bar, el, legend } from "./dom.js";

export const NONE = "–";

// The fields of a cache report, in the order in which they are stacked.
export const OUTCOMES = {
  hit_local: "Hit on the worker",
  hit_host: "Hit in host memory",
  hit_peer: "Hit on a peer",
  hit_disk: "Hit on disk",
  miss_evicted: "Evicted",
  miss_elsewhere: "On another worker",
  miss_state: "No state",
  miss_tail: "Partial block",
  miss_bypassed: "Not looked up",
  miss_new: "New or changed text",
};

const whole = new Intl.NumberFormat("en");
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export function count(value) {
  if (value === null) return NONE;
  return value < 100_000 ? whole.format(value) : brief.format(value);
}

export function percent(share) {
  if (share === null) return NONE;
  return share > 0 && share < 0.0005 ? "<0.1%" : `${(share * 100).toFixed(1)}%`;
}

export function duration(seconds) {
  if (seconds === null) return NONE;
  if (seconds >= 1) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

export const clock = (unixS) => new Date(unixS * 1000).toLocaleTimeString("en-GB");

const sum = (values) => values.reduce((total, value) => total + value, 0);

export const numTokens = (report) => sum(Object.values(report));

/** Returns the share of a cache report's tokens that were hits, or null if it has none. */
export function hitRate(report) {
  if (!report || !numTokens(report)) return null;
  const hits = Object.keys(report).filter((outcome) => outcome.startsWith("hit_"));
  return sum(hits.map((outcome) => report[outcome])) / numTokens(report);
}

export const outcomesIn = (report) => Object.keys(OUTCOMES).filter((outcome) => report[outcome]);

export function outcomeBar(report) {
  const part = (outcome) => ({
    share: report[outcome] / numTokens(report),
    color: outcome,
    title: `${OUTCOMES[outcome]}: ${count(report[outcome])} tokens`,
  });
  return bar(outcomesIn(report).map(part));
}

export function outcomeLegend(report) {
  const item = (outcome) => ({
    color: outcome,
    label: OUTCOMES[outcome],
    value: percent(report[outcome] / numTokens(report)),
  });
  return legend(outcomesIn(report).map(item));
}

/** Returns a share as a small bar with its figure. */
export function meter(share, color = "hit_local", fullShare = 1) {
  if (share === null) return NONE;
  return el("div", "metered", bar([{ share: share / fullShare, color }]), percent(share));
}
