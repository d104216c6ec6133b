// Shows in each WanSprint node what it did. None of it is saved with the workflow.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, findNode, rootGraph } from "./dom.js";
import { player } from "./player.js";
import { profileView } from "./profile.js";

const PROFILE = "WanSprintProfile";
const COMPARE = "WanSprintCompare";
const DOCTOR = "WanSprintDoctor";
// What needs attention comes first, where it is seen without scrolling.
const LEVELS = ["progress", "error", "warning", "result", "info", "detail"];

const CONTROLS = "button, select, input, canvas";

const boxes = new WeakMap();
// By workflow and node. A workflow's nodes are made anew each time that its tab is opened.
const states = new Map();

function addBox(node) {
  const [lines, table] = [element("div", { className: "wansprint-status" }), element("div")];
  const box = element("div", { className: "wansprint-box" }, element("div", {}, lines, table));
  // In the Vue renderer, a drag or the wheel would otherwise move the canvas.
  box.addEventListener("pointerdown", (event) => event.target.closest(CONTROLS) && event.stopPropagation());
  box.dataset.captureWheel = "true";
  box.tabIndex = -1;
  const large = [PROFILE, DOCTOR, COMPARE].includes(node.comfyClass);
  const height = large ? 300 : 90;
  box.style.setProperty("--height", `${height - 20}px`);
  const widget = node.addDOMWidget("status", "wansprint-status", box, { serialize: false, getMinHeight: () => height });
  widget.serialize = false;
  boxes.set(node, { lines, table });
  if (large) node.setSize([560, node.computeSize()[1] + 200]);
  if (node.comfyClass === DOCTOR) lines.before(copyButton(lines));
}

function copyButton(lines) {
  const button = element("button", { className: "wansprint-copy" }, "Copy the report");
  button.addEventListener("click", () => {
    // The clipboard's own API is missing on a server that is reached by plain HTTP.
    getSelection().selectAllChildren(lines);
    navigator.clipboard ? navigator.clipboard.writeText(lines.innerText) : document.execCommand("copy");
  });
  return button;
}

function stateOf(workflow, id) {
  const key = workflow ?? rootGraph().id;
  if (!states.has(key)) states.set(key, new Map());
  if (!states.get(key).has(id)) states.get(key).set(id, { lines: [] });
  return states.get(key).get(id);
}

function show(id) {
  const [box, state] = [boxes.get(findNode(id)), states.get(rootGraph().id)?.get(id)];
  if (!box || !state) return;
  const lines = LEVELS.flatMap((level) => state.lines.filter((line) => line.level === level));
  box.lines.replaceChildren(...lines.map(({ text, level }) => element("div", { className: level }, text)));
  box.table.replaceChildren(state.table ?? "");
}

function onStatus({ workflow, node, lines, prompt_id }) {
  const state = stateOf(workflow, node);
  Object.assign(state, { lines, prompt_id, table: state.prompt_id === prompt_id ? state.table : undefined });
  show(node);
}

// A cached node says nothing, but its output is there. That fills a box that a reload has emptied.
async function onOutput(workflow, node, output) {
  const state = stateOf(workflow, node);
  const line = (text) => ({ text, level: output.warnings?.includes(text) ? "warning" : "info" });
  if (!state.lines.length) state.lines = output.text?.[0].split("\n").map(line) ?? [];
  const file = output.files?.find(({ filename }) => filename === "profile.json");
  if (file) state.table = await profileView(file);
  if (output.comparison) state.table = player(output.comparison[0]);
  show(node);
}

app.registerExtension({
  name: "WanSprint.status",
  nodeCreated(node) {
    if (node.comfyClass?.startsWith("WanSprint")) addBox(node);
  },
  afterConfigureGraph() {
    for (const id of states.get(rootGraph().id)?.keys() ?? []) show(id);
  },
  setup() {
    api.addEventListener("wansprint.status", ({ detail }) => onStatus(detail));
    api.addEventListener("wansprint.job", ({ detail: { workflow, outputs } }) => {
      for (const [node, output] of Object.entries(outputs)) onOutput(workflow, node, output);
    });
  },
});
