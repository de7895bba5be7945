// Reads the gateway every few seconds, and shows one of three views: loading, sign-in or the board.

import { drawCurve, drawHistory } from "./charts.js";
import { byId, fill } from "./dom.js";
import { clock } from "./format.js";
import { showHealth, showPanels } from "./panels.js";
import { isInUse, showNoRequests, showRequests } from "./requests.js";

const REFRESH_MS = 5000;
const TIMEOUT_MS = 20000;
const KEY = "warmfleet-admin-key"; // in sessionStorage, which ends with the tab

class KeyError extends Error {}

// The model and the period are in the address, so that a view can be bookmarked.
const view = new URLSearchParams(location.hash.slice(1));
const periodInputs = [...byId("window").elements];
let shown = null; // the overview on the board
let searchedId = "";
let isPaused = false;
let timer = null;
// Each counts its reads, so that a slow answer cannot replace a later one.
let numOverviewReads = 0;
let numRequestReads = 0;

async function read(path, parameters) {
  const key = sessionStorage.getItem(KEY);
  const url = new URL(`api/${path}?${new URLSearchParams(parameters)}`, import.meta.url);
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  let response;
  try {
    response = await fetch(url, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  } catch {
    throw new Error("The gateway does not answer.");
  }
  // A proxy's page of errors is not JSON.
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const message = body?.error?.message ?? `The gateway answered with status ${response.status}.`;
  throw response.status === 401 ? new KeyError(message) : new Error(message);
}

function showView(id) {
  for (const each of ["loading", "sign-in", "board"]) byId(each).hidden = each !== id;
  byId("controls").hidden = id !== "board";
  byId("sign-out").hidden = !sessionStorage.getItem(KEY);
}

function askForKey(problem) {
  clearTimeout(timer);
  numOverviewReads++;
  sessionStorage.removeItem(KEY);
  shown = null;
  byId("timeline").close();
  byId("error").hidden = true;
  fill("key-problem", problem);
  showView("sign-in");
  byId("key").value = "";
  byId("key").focus();
}

function showError(error) {
  const age = shown ? ` These figures are from ${clock(shown.readUnixS)}.` : "";
  fill("error-text", `${error.message}${age}`);
  byId("error").hidden = false;
  byId("loading").hidden = true;
  byId("board").classList.add("stale");
}

/** Gives a `select` these pairs of a value and a label. An open list would close, so only if new. */
function setOptions(select, choices, value) {
  const present = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(present) !== JSON.stringify(choices)) {
    select.replaceChildren(...choices.map(([each, label]) => new Option(label, each)));
  }
  select.value = value;
}

function showOverview(overview) {
  shown = overview;
  byId("error").hidden = true;
  byId("board").classList.remove("stale");
  byId("board").classList.toggle("no-fleet", !overview.is_up);
  showView("board");
  fill("updated", `Updated ${clock(overview.readUnixS)}`);
  const models = overview.models.map(({ name, is_up: up }) => [name, up ? name : `${name} (not up)`]);
  setOptions(byId("model"), models, overview.model);
  showHealth(overview);
  if (!overview.is_up) return;

  const chosen = byId("tenant").value;
  const names = new Set([chosen, ...overview.tenants.map((row) => row.tenant)].filter(Boolean));
  const tenants = [...names].sort().map((name) => [name, name]);
  setOptions(byId("tenant"), [["", "All tenants"], ...tenants], chosen);
  showPanels(overview);
  drawHistory(overview);
  drawCurve(overview);
}

async function refreshRequests({ isAsked }) {
  const number = ++numRequestReads;
  const tenant = byId("tenant").value;
  const parameters = { model: shown.model, id: searchedId, tenant, order: byId("order").value };
  try {
    const { requests } = await read("requests", parameters);
    if (number !== numRequestReads || (!isAsked && isInUse())) return;
    if (requests.length) showRequests(requests);
    else if (searchedId || tenant) showNoRequests("No recent request of this model matches.");
    else showNoRequests("No request has ended yet.");
  } catch (error) {
    if (number === numRequestReads) showNoRequests(error.message);
  }
}

async function refresh() {
  clearTimeout(timer);
  const number = ++numOverviewReads;
  const period = periodInputs.find((input) => input.checked).value;
  try {
    const overview = await read("overview", { model: view.get("model") ?? "", window: period });
    if (number !== numOverviewReads) return;
    const isNewModel = overview.model !== shown?.model;
    showOverview({ ...overview, readUnixS: Date.now() / 1000 });
    if (isNewModel) showNoRequests("Reading requests…");
    if (overview.is_up) refreshRequests({ isAsked: isNewModel });
  } catch (error) {
    if (number !== numOverviewReads) return;
    if (error instanceof KeyError) {
      // With no key offered, the form itself says what is missing, unless no key would do.
      const isTelling = sessionStorage.getItem(KEY) || error.message.includes("--admin-key");
      askForKey(isTelling ? error.message : "");
      return;
    }
    showError(error);
  }
  if (!isPaused && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function choose(name, value) {
  view.set(name, value);
  history.replaceState(null, "", `#${view}`);
  refresh();
}

function search(event) {
  event.preventDefault();
  searchedId = byId("request-id").value.trim();
  refreshRequests({ isAsked: true });
}

byId("model").addEventListener("change", (event) => choose("model", event.target.value));
byId("window").addEventListener("change", (event) => choose("window", event.target.value));
byId("retry").addEventListener("click", refresh);
byId("sign-out").addEventListener("click", () => askForKey(""));
byId("search").addEventListener("submit", search);
byId("tenant").addEventListener("change", search);
byId("order").addEventListener("change", search);
byId("request-id").addEventListener("input", (event) => event.target.value || search(event));
byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  fill("pause", isPaused ? "Resume" : "Pause");
  if (isPaused) clearTimeout(timer);
  else refresh();
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (!/^[!-~]+$/.test(key)) return askForKey("A key has only visible ASCII characters.");
  sessionStorage.setItem(KEY, key);
  byId("key").value = "";
  showView("loading");
  return refresh();
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !isPaused && byId("sign-in").hidden) refresh();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  if (shown?.is_up) showOverview(shown); // The charts' colors do not follow the style sheet.
});

for (const input of periodInputs) input.checked ||= input.value === view.get("window");
refresh();
