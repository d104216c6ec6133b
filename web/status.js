// Shows in each WanSprint node what it did. None of it is saved with the workflow.
import { app } from "../../scripts/app.js";
import { element, findNode, isActive } from "./dom.js";
import { player } from "./player.js";
import { profileView } from "./profile.js";
import { chosenQualities, qualityLines } from "./quality.js";
import { activeTab, isEarlier, onChange } from "./tabs.js";

const DOCTOR = "WanSprintDoctor";
// A new node gets this width and box height, which fit its usual text and a warning.
const USUAL_SIZE = [460, 240];
const LARGE = { WanSprintProfile: [560, 500], WanSprintCompare: [560, 500], [DOCTOR]: [720, 760] };
// The job's sentence and what needs attention come first, where they are seen without scrolling.
const LEVELS = ["summary", "progress", "error", "warning", "result", "info", "detail"];
const CONTROLS = "button, select, input, canvas, summary";

const boxes = new WeakMap();
const views = new WeakMap();
let filled = new Set();

function addBox(node) {
  const lines = element("div", { className: "wansprint-status" });
  const more = element("div");
  const table = element("div");
  const details = element("details", { hidden: true }, element("summary", {}, "Details"), more);
  const box = element("div", { className: "wansprint-box" }, element("div", {}, lines, details, table));
  // In the Vue renderer, a drag or the wheel would otherwise move the canvas.
  box.addEventListener("pointerdown", (event) => event.target.closest(CONTROLS) && event.stopPropagation());
  box.dataset.captureWheel = "true";
  box.tabIndex = -1;
  // The minimum fits the nodes of saved workflows, which would otherwise grow into their neighbours.
  const least = node.comfyClass in LARGE ? 300 : 90;
  box.style.setProperty("--height", `${least - 20}px`);
  const options = { serialize: false, hideInPanel: true, getMinHeight: () => least };
  const widget = node.addDOMWidget("status", "wansprint-status", box, options);
  widget.serialize = false;
  boxes.set(node, { lines, details, more, table });
  const [width, height] = LARGE[node.comfyClass] ?? USUAL_SIZE;
  node.setSize([width, node.computeSize()[1] - least + height]);
  if (node.comfyClass !== DOCTOR) return;
  lines.classList.add("wansprint-report");
  lines.before(copyButton(lines));
}

function copyButton(lines) {
  const button = element("button", { className: "wansprint-copy" }, "Copy the report");
  button.addEventListener("click", () => {
    // The clipboard's own API is missing on a server that is reached by plain HTTP.
    getSelection().selectAllChildren(lines);
    if (navigator.clipboard) navigator.clipboard.writeText(lines.innerText);
    else document.execCommand("copy");
  });
  return button;
}

// Sorts lines by level, and puts cached ones under a heading. A cached warning still holds, so it keeps its place.
function inOrder(lines) {
  const unique = [...new Map(lines.map((line) => [line.text, line])).values()];
  const sorted = LEVELS.flatMap((level) => unique.filter((line) => line.level === level));
  const earlier = sorted.filter(({ cached, level }) => cached && level !== "warning");
  const heading = earlier.length ? [{ text: "From an earlier run:", level: "earlier" }] : [];
  return [...sorted.filter((line) => !earlier.includes(line)), ...heading, ...earlier];
}

// Text that stays the same is left alone, so that it can be selected.
function fill(holder, lines) {
  const key = JSON.stringify(lines);
  if (holder.wansprintKey === key) return;
  holder.wansprintKey = key;
  holder.replaceChildren(...lines.map(({ text, level }) => element("div", { className: level }, text)));
}

function viewOf(output) {
  const file = output?.files?.find(({ filename }) => filename === "profile.json");
  if (!file && !output?.comparison) return null;
  if (!views.has(output)) {
    views.set(output, file ? element("div") : player(output.comparison[0]));
    const failed = ({ message }) => element("div", { className: "warning" }, message);
    if (file) profileView(file).catch(failed).then((view) => views.get(output).append(view));
  }
  return views.get(output);
}

// A node in a subgraph that is used several times has a state for each use.
function show(box, states) {
  fill(box.lines, inOrder(states.flatMap(({ lines }) => lines)));
  fill(box.more, inOrder(states.flatMap(({ details }) => details ?? [])));
  box.details.hidden = !box.more.children.length;
  const view = viewOf(states.at(-1)?.output);
  if (box.table.firstChild !== view) box.table.replaceChildren(...(view ? [view] : []));
}

// Returns each node's id with its state. An Optimize node with no text from its present quality says what that does.
function statesOf(tab) {
  const states = new Map();
  for (const [id, state] of tab.nodes) {
    const isOutdated = isEarlier(tab, id);
    const marked = (line) => {
      const level = line.text === tab.job?.summary ? "summary" : line.level;
      return { ...line, level, cached: line.cached || (isOutdated && level !== "progress") };
    };
    states.set(id, { ...state, lines: state.lines.map(marked), details: state.details?.map(marked) });
  }
  for (const [id, quality] of chosenQualities()) {
    if (states.has(id) && !isEarlier(tab, id)) continue;
    const { lines = [], ...state } = states.get(id) ?? {};
    states.set(id, { ...state, lines: [{ text: qualityLines().get(quality), level: "info" }, ...lines] });
  }
  return states;
}

function update() {
  const states = new Map([...filled].map((box) => [box, []]));
  for (const [id, state] of statesOf(activeTab())) {
    const box = boxes.get(findNode(id));
    if (box && isActive(id)) states.set(box, [...(states.get(box) ?? []), state]);
  }
  for (const [box, some] of states) show(box, some);
  filled = new Set([...states].filter(([, some]) => some.length).map(([box]) => box));
}

app.registerExtension({
  name: "WanSprint.status",
  nodeCreated(node) {
    if (node.comfyClass?.startsWith("WanSprint")) addBox(node);
  },
  setup: () => onChange(update),
});
