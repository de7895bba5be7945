// Fills the panels that show a fleet's overview, as overview.py builds it.

import { bar, el, empty, facts, fill, name, sentence, state, table, tenantName } from "./dom.js";
import { NONE, count, duration, hitRate, meter, numTokens, outcomeBar, percent } from "./format.js";

const HEALTH = {
  well: ["Healthy", "good"],
  degraded: ["Degraded", "warn"],
  down: ["Not serving", "bad"],
};
const WORKER_TONES = { ready: "good", restarting: "bad" };

export function showHealth({ health, model, models, workers, wanted_workers: wanted, total }) {
  const [word, tone] = HEALTH[health.level];
  const notes = health.notes.length ? health.notes : ["Every worker and the controller are ready."];
  const numReady = workers.filter((worker) => worker.state === "ready").length;
  const othersDown = models.filter((other) => !other.is_up && other.name !== model);
  fill(
    "health",
    el("p", `answer ${tone}`, el("span", "dot"), word),
    el("ul", health.notes.length ? "" : "faint", notes.map((note) => el("li", "", note))),
    othersDown.map((other) => el("p", "warn", "The model ", name(other.name), " is not up.")),
    total &&
      facts({
        Workers: `${numReady} of ${wanted}`,
        Requests: count(total.requests),
        Failed: count(total.failed),
        Refused: count(total.overloaded + total.rate_limited),
      }),
  );
}

export function showPanels(overview) {
  showHitRate(overview);
  showFixes(overview);
  showPrefixes(overview);
  showWorkers(overview);
  showTenants(overview);
  showPins(overview);
}

const noAnswer = (reason) => [el("p", "answer faint", NONE), el("p", "faint", reason)];

function showHitRate({ activity, total, unavailable }) {
  if (!activity) return fill("hit-rate", noAnswer(unavailable.activity));
  const report = total.prompt_tokens;
  if (!numTokens(report)) return fill("hit-rate", noAnswer("No prompt in this period."));
  const basis = el("small", "", `of ${count(numTokens(report))} prompt tokens`);
  return fill(
    "hit-rate",
    el("p", "answer", percent(hitRate(report)), basis),
    outcomeBar(report),
    facts({
      "First token, median": duration(activity.median_ttft_s),
      "90th percentile": duration(activity.p90_ttft_s),
      Generated: count(total.generated_tokens),
    }),
  );
}

function showFixes({ activity, total, fixes, unavailable }) {
  if (!fixes.length) {
    let reason = "No miss in this period has a known fix: the rest is text that was new.";
    if (!activity) reason = unavailable.activity;
    else if (!numTokens(total.prompt_tokens)) reason = "Causes appear once prompts have missed.";
    fill("best-fix", noAnswer(reason));
    fill("fixes", empty(reason));
    return;
  }
  const title = (fix) => [
    el("b", "", sentence(fix.title)),
    fix.tenant ? el("span", "faint", " · ", name(fix.tenant)) : null,
  ];
  const [best] = fixes;
  const gain = `+${(best.share * 100).toFixed(1)} points`;
  fill(
    "best-fix",
    el("p", "answer", gain, el("small", "", "at most")),
    el("p", "", title(best)),
    el("p", "faint", sentence(best.remedy)),
  );
  const item = (fix) =>
    el(
      "li",
      "",
      el("div", "", title(fix)),
      meter(fix.share, "miss_evicted", best.share),
      el("p", "faint", sentence(fix.remedy)),
    );
  fill("fixes", el("ol", "fixes", fixes.map(item)));
}

/** Says whether the tree has a further branch at `level` below row `index`, in the same parent. */
function goesOn(prefixes, index, level) {
  return prefixes.slice(index + 1).find((later) => later.level <= level)?.level === level;
}

function showPrefixes({ activity, unavailable }) {
  if (!activity) return fill("prefixes", empty(unavailable.activity));
  const { prefixes } = activity;
  if (!prefixes.length) return fill("prefixes", empty("No two recent prompts share a block."));
  const branch = (prefix, index) => {
    const guides = [];
    for (let level = 1; level <= prefix.level; level++) {
      const guide = el("span", "guide");
      guide.classList.toggle("goes-on", goesOn(prefixes, index, level));
      guide.classList.toggle("joins", level === prefix.level);
      guides.push(guide);
    }
    return el(
      "div",
      "branch",
      guides,
      el("span", "unseen", `Level ${prefix.level + 1}: `),
      el("b", "", `${count(prefix.num_tokens)} tokens`),
      prefix.level === 0 && el("span", "faint", tenantName(prefix.tenant)),
    );
  };
  const columns = [
    ["Prefix", "", branch],
    ["Requests", "number", (prefix) => count(prefix.num_requests)],
    ["Hit rate of this part", "wide", (prefix) => meter(prefix.hit_rate)],
  ];
  return fill("prefixes", table(columns, prefixes, "tree"));
}

function poolBar(load) {
  const size = Math.max(load.running_blocks + load.cached_blocks + load.free_blocks, 1);
  const part = (blocks, color, what) => ({
    share: blocks / size,
    color,
    title: `${count(blocks)} blocks ${what}`,
  });
  const parts = [
    part(load.running_blocks, "prefill", "running or kept"),
    part(load.cached_blocks, "fetch", "cached"),
  ];
  const used = percent((load.running_blocks + load.cached_blocks) / size);
  return el("div", "metered", bar(parts, parts.map((each) => each.title).join(", ")), used);
}

function showWorkers({ workers }) {
  if (!workers.length) return fill("workers", empty("The fleet has no worker."));
  const status = (worker) => [
    state(worker.state, WORKER_TONES[worker.state] ?? "warn"),
    worker.detail ? el("span", "faint wraps", worker.detail) : null,
  ];
  const ofLoad = (cell) => (worker) => (worker.load ? cell(worker.load) : NONE);
  const figure = (field) => ofLoad((load) => count(load[field]));
  const columns = [
    ["Worker", "", (worker) => String(worker.id)],
    ["State", "", status],
    ["Node", "", (worker) => name(worker.node)],
    ["Hit rate", "", ofLoad((load) => meter(hitRate(load.prompt_tokens)))],
    ["Device blocks, running and cached", "", ofLoad(poolBar)],
    ["Host blocks", "number", figure("host_cached_blocks")],
    ["Running", "number", figure("num_running")],
    ["Waiting", "number", figure("num_waiting")],
    ["Evictions", "number", figure("evictions")],
    ["Preemptions", "number", figure("preemptions")],
    ["Restarts", "number", (worker) => count(worker.restarts)],
  ];
  return fill("workers", table(columns, workers));
}

function limitsOf({ limits }) {
  const parts = [
    limits.weight && limits.weight !== 1 && `weight ${limits.weight}`,
    limits.cache_share && `${Math.round(limits.cache_share * 100)}% of the cache`,
    limits.requests_per_minute && `${count(limits.requests_per_minute)} requests/min`,
    limits.tokens_per_minute && `${count(limits.tokens_per_minute)} tokens/min`,
  ];
  return el("span", "faint wraps", parts.filter(Boolean).join(" · ") || NONE);
}

function showTenants({ tenants, unavailable }) {
  if (!tenants.length) {
    return fill("tenants", empty(unavailable.activity ?? "No tenant has sent a request yet."));
  }
  const trouble = (value) => el("span", value ? "bad" : "", count(value));
  const columns = [
    ["Tenant", "", (row) => tenantName(row.tenant)],
    ["Requests", "number", (row) => count(row.traffic.requests)],
    ["Refused", "number", (row) => trouble(row.traffic.overloaded + row.traffic.rate_limited)],
    ["Hit rate", "", (row) => meter(hitRate(row.traffic.prompt_tokens))],
    ["First token", "number", (row) => duration(row.median_ttft_s)],
    ["Cache held", "number", (row) => percent(row.cache_held)],
    ["Limits", "", limitsOf],
  ];
  return fill("tenants", table(columns, tenants));
}

function showPins({ pins, num_pins: numPins, unavailable }) {
  if (!pins.length) {
    const hint = "Nothing is pinned. `warmfleet pin` keeps prompts cached.";
    return fill("pins", empty(unavailable.pins ?? hint));
  }
  const warmth = (pin) =>
    state(
      `${pin.num_warm_prompts} of ${pin.num_prompts}`,
      pin.num_warm_prompts === pin.num_prompts ? "good" : "warn",
    );
  const columns = [
    ["Pin", "", (pin) => [name(pin.id, "id"), el("div", "faint", tenantName(pin.tenant))]],
    ["Tokens", "number", (pin) => count(pin.num_tokens)],
    ["Warm", "number", warmth],
  ];
  const rest = `These are the largest ${pins.length} of ${count(numPins)}.`;
  return fill("pins", table(columns, pins), numPins > pins.length && el("p", "caption", rest));
}
