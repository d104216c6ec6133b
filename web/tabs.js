// Tracks the status of each workflow tab's last job. Two tabs may hold workflows with the same id, so a job belongs to
// the tab that was open when it was queued. None of it is saved.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { chosenQualities } from "./quality.js";
import { get, queuedIds } from "./server.js";

const MAX_JOBS = 1000;

const tabs = new WeakMap();
const tabOfJob = new Map();
const running = new Set();
const waiting = new Set();
const qualitiesOfJob = new Map();
const listeners = [];
// A job's first messages can overtake the answer that gives its id, so they wait in line behind it.
let inLine = Promise.resolve();

const workflows = () => app.extensionManager.workflow;
const isOurs = (kind) => kind?.startsWith("WanSprint");
export const notify = () => listeners.forEach((listener) => listener());

// Returns the open tab's state. Its `nodes` maps each id in the prompt to that node's `lines`, `details` and `output`.
// Its `qualities` are those of its `job`, and its `panel` is that of a command.
export function activeTab() {
  // The change tracker lasts through renaming and undoing, and ends when the tab is closed.
  const key = workflows().activeWorkflow?.changeTracker ?? app;
  if (!tabs.has(key)) tabs.set(key, { nodes: new Map(), job: null, qualities: new Map(), panel: null });
  return tabs.get(key);
}

// Tells whether a tab has a job in the queue, and none running.
export const isWaiting = (tab) => !running.has(tab) && [...waiting].some((id) => tabOfJob.get(id) === tab);

// Tells whether the text of a node in the open tab is outdated, by a queued job or by another quality.
export function isEarlier(tab, id) {
  return isWaiting(tab) || (tab.qualities.has(id) && tab.qualities.get(id) !== chosenQualities().get(id));
}

// Calls the listener when a status changes, when another tab is opened, and when the graph changes.
export function onChange(listener) {
  listeners.push(listener);
}

function later(work) {
  inLine = inLine.then(work).then(notify).catch(console.error);
}

function remember(id, tab) {
  tabOfJob.set(id, tab);
  if (tabOfJob.size > MAX_JOBS) tabOfJob.delete(tabOfJob.keys().next().value);
}

// Finds a job's tab. For a job from before a reload, only its workflow's id is known.
function tabOf({ prompt_id, workflow }) {
  const { id } = app.rootGraph;
  if (!tabOfJob.has(prompt_id) && (workflow ?? id) === id) remember(prompt_id, activeTab());
  return tabOfJob.get(prompt_id);
}

function followQueueing() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (...args) {
    const tab = activeTab();
    const qualities = chosenQualities();
    const answer = queuePrompt.apply(this, args);
    const settled = answer.then(
      ({ prompt_id }) => () => onQueued(prompt_id, tab, qualities),
      (error) => () => onRefusal(tab, error.response?.node_errors ?? {}),
    );
    later(async () => (await settled)());
    return answer;
  };
}

function onQueued(id, tab, qualities) {
  remember(id, tab);
  waiting.add(id);
  qualitiesOfJob.set(id, qualities);
}

// Forgets the jobs that were taken out of the queue. It returns nothing, so that later messages need not wait for it.
function onQueueChange() {
  const known = [...waiting];
  const forgetOthers = (queued) => known.filter((id) => !queued.has(id)).forEach((id) => waiting.delete(id));
  if (known.length) queuedIds().then((queued) => later(() => forgetOthers(queued)), console.error);
}

function clear(tab) {
  Object.assign(tab, { nodes: new Map(), job: null, qualities: new Map() });
  running.delete(tab);
}

function onRefusal(tab, errors) {
  if (!running.has(tab)) clear(tab);
  for (const [node, found] of Object.entries(errors).filter(([, { class_type }]) => isOurs(class_type))) {
    const lines = found.errors.map(({ message, details }) => ({ level: "error", text: `${message}: ${details}` }));
    tab.nodes.set(node, { lines });
  }
}

// Clears the tab when its job starts. The server then repeats what still holds.
function onStart({ prompt_id }) {
  const tab = tabOfJob.get(prompt_id);
  if (!tab) return;
  const qualities = qualitiesOfJob.get(prompt_id) ?? new Map();
  Object.assign(tab, { nodes: new Map(), job: { id: prompt_id, outcome: "running" }, qualities });
  qualitiesOfJob.delete(prompt_id);
  waiting.delete(prompt_id);
  running.add(tab);
}

// ComfyUI names no node once a job is over. A job that has not reported by then has nothing to report.
function onExecuting(node) {
  if (node != null) return;
  for (const tab of running) tab.job = null;
  running.clear();
}

function onStatus(detail) {
  const tab = tabOf(detail);
  if (!tab) return;
  if (tab.job?.id !== detail.prompt_id) Object.assign(tab, { nodes: new Map(), job: { id: detail.prompt_id } });
  tab.job.outcome = "running";
  tab.nodes.set(detail.node, detail);
  waiting.delete(detail.prompt_id);
  running.add(tab);
}

function onEnd(tab, id, { nodes, outputs, ...job }) {
  if (!tab) return;
  tab.job = { id, ...job };
  tab.nodes = new Map(Object.entries(nodes).map(([node, report]) => [node, { ...report, output: outputs[node] }]));
  running.delete(tab);
}

function onDisconnect() {
  for (const tab of new Set(tabOfJob.values())) {
    for (const state of tab.nodes.values()) {
      state.lines = state.lines.filter(({ level }) => level !== "progress").map((line) => ({ ...line, cached: true }));
    }
    if (running.has(tab)) tab.job.outcome = "disconnected";
  }
}

async function onReconnect() {
  for (const tab of [...running]) {
    const { id } = tab.job;
    const isQueued = (await get("/queue")).queue_running.some((item) => item[1] === id);
    const entry = isQueued ? null : (await get(`/history/${id}`))[id];
    if (entry?.wansprint) onEnd(tab, id, { ...entry.wansprint, outputs: entry.outputs });
    else if (entry) tab.job = null;
    else tab.job.outcome = isQueued ? "running" : "lost";
    if (!isQueued) running.delete(tab);
  }
}

app.registerExtension({
  name: "WanSprint.tabs",
  afterConfigureGraph: () => later(() => {}),
  setup() {
    followQueueing();
    const handlers = {
      status: onQueueChange,
      execution_start: onStart,
      executing: onExecuting,
      "wansprint.status": onStatus,
      "wansprint.job": (detail) => onEnd(tabOf(detail), detail.prompt_id, detail),
      reconnecting: onDisconnect,
      reconnected: onReconnect,
    };
    for (const [event, handle] of Object.entries(handlers)) {
      api.addEventListener(event, ({ detail }) => later(() => handle(detail)));
    }
    api.addEventListener("graphChanged", notify);
    // A graph is built before its tab becomes the open one, so afterConfigureGraph comes too early.
    workflows().$onAction(({ name, after }) => name === "openWorkflow" && after(notify));
  },
});
