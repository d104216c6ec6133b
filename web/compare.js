// Runs Compare with stock. The server writes the prompt, and this file queues it, follows it and shows the result.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { commandPanel, line, promptOfRun } from "./command.js";
import { element, figure } from "./dom.js";
import { showNotices } from "./notices.js";
import { player } from "./player.js";
import { ask, explainLoss, get, post, queuedIds } from "./server.js";
import { activeTab } from "./tabs.js";

const COMMAND = "WanSprint.CompareWithStock";
const TITLE = "Compare with stock";
const SIDES = { stock: "Stock", wansprint: "WanSprint" };
const CANCELLED = "Cancelled. Nothing is left in the queue.";
const POLL_MS = 500;

// Maps each tab whose comparison is running to its panel.
const running = new WeakMap();

const titleOf = (prompt, node) => prompt[node]?._meta?.title ?? `Node ${node}`;

async function compareWithStock() {
  const tab = activeTab();
  if (running.has(tab)) return running.get(tab).show();
  const panel = commandPanel(tab, TITLE);
  const cancelling = new AbortController();
  running.set(tab, panel);
  panel.heading.append(`: ${app.extensionManager.workflow.activeWorkflow.filename}`);
  Object.assign(panel.button, { textContent: "Cancel", onclick: () => cancelling.abort() });
  panel.body.replaceChildren(line("Waiting in the queue.", "progress"));
  panel.show();
  try {
    panel.body.replaceChildren(...(await run(tab, panel, cancelling.signal)));
  } catch (error) {
    panel.body.replaceChildren(line(error.message, "error"));
  }
  running.delete(tab);
  Object.assign(panel.button, { textContent: "Close", onclick: panel.close });
  panel.show();
}

async function run(tab, panel, signal) {
  const { output, workflow } = await promptOfRun();
  const { prompt, videos, notes } = await ask("/wansprint/compare_with_stock", output);
  if (signal.aborted) return [line(CANCELLED)];
  if (tab !== activeTab()) throw new Error("Another tab was opened meanwhile, so nothing was compared.");
  const queued = await api.queuePrompt(0, { output: prompt, workflow }).catch((error) => {
    if (!error.response) explainLoss(error);
    throw new Error(refusal(prompt, error.response));
  });
  const entry = await follow(queued.prompt_id, prompt, panel.body, signal);
  const events = Object.fromEntries(entry?.status.messages ?? []);
  const failure = events.execution_error;
  if (failure) throw new Error(`${titleOf(prompt, failure.node_id)}: ${failure.exception_message}`);
  if (!events.execution_success) return [line(CANCELLED)];
  const { against_stock: speed, warnings } = entry.wansprint;
  if (speed) panel.heading.append(`, ${speed.setting}`);
  const beside = [warningList(warnings, output), ...speedView(speed), ...notes.map((text) => line(text))];
  return videos.flatMap((node, place) => [
    ...(videos.length > 1 ? [element("h4", {}, titleOf(prompt, node))] : []),
    entry.outputs[node] ? videoView(entry.outputs[node], place ? [] : beside) : line(refusal(prompt, queued), "error"),
  ]);
}

function refusal(prompt, { error, node_errors }) {
  const causes = Object.entries(node_errors ?? {}).flatMap(([node, { errors }]) =>
    errors.map(({ message, details }) => `${titleOf(prompt, node)}: ${message}. ${details}`),
  );
  return causes.join("\n") || error?.message;
}

// Shows progress until the prompt has left the queue. Returns its entry in the history, if it ever started.
async function follow(id, prompt, body, signal) {
  const showProgress = ({ detail: { prompt_id, nodes } }) => {
    const node = Object.values(nodes).findLast(({ state }) => state === "running");
    if (prompt_id !== id || !node || signal.aborted) return;
    const share = node.max > 1 ? `, ${Math.round((100 * node.value) / node.max)}%` : "";
    body.replaceChildren(line(`Running ${titleOf(prompt, node.real_node_id)}${share}`, "progress"));
  };
  api.addEventListener("progress_state", showProgress);
  try {
    for (;;) {
      if (signal.aborted) {
        // This repeats in each round, since ComfyUI forgets an interrupt that comes just as the prompt starts.
        body.replaceChildren(line("Cancelling.", "progress"));
        await post("/queue", { delete: [id] });
        await post("/interrupt", { prompt_id: id });
      }
      if (!(await queuedIds()).has(id)) return (await get(`/history/${id}`))[id];
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  } finally {
    api.removeEventListener("progress_state", showProgress);
  }
}

// Lists the warnings of the user's own nodes. Stock's side would only repeat them.
function warningList(warnings, prompt) {
  const list = element("div", { className: "wansprint-notices" });
  const own = warnings.filter(({ node }) => node in prompt).map((warning) => ({ ...warning, level: "warning" }));
  showNotices(list, own, ({ node, text }) => `${titleOf(prompt, node)}: ${text}`);
  return list;
}

function speedView(speed) {
  if (!speed) return [line("No speed was measured. The server's console says why.", "warning")];
  const row = (tag, ...cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const seconds = (title, ofSide) => row("td", title, ...Object.keys(SIDES).map((side) => figure(ofSide(side))));
  const rows = [
    ...speed.stages.map((stage) => seconds(stage.name, (side) => stage[side])),
    Object.assign(seconds("The whole job, without saving", (side) => speed[side].job_s), { className: "result" }),
    seconds("Loading and compiling, not counted", (side) => speed[side].one_off_s),
  ];
  const titles = element("thead", {}, row("th", "Seconds", ...Object.values(SIDES)));
  return [
    line(speed.text, speed.is_slower ? "warning" : "result"),
    element("table", { className: "wansprint-table" }, titles, element("tbody", {}, ...rows)),
  ];
}

// Puts a player beside its verdict and `more`. The text scrolls by itself, so that the controls stay in view.
function videoView({ text, warnings, comparison }, more) {
  const [verdict, ...figures] = text[0].split("\n");
  const level = warnings.length ? "warning" : "result";
  const words = element("div", {}, line(verdict, level), line(figures.join(" ")), ...more);
  return element("div", { className: "wansprint-comparison" }, player(comparison[0], Object.values(SIDES)), words);
}

app.registerExtension({
  name: "WanSprint.compare",
  commands: [{ id: COMMAND, label: TITLE, function: () => void compareWithStock() }],
  menuCommands: [{ path: ["WanSprint"], commands: [COMMAND] }],
  getCanvasMenuItems: () => [null, { content: TITLE, callback: compareWithStock }],
});
