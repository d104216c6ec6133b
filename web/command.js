// The menu's commands share a panel for their result, which belongs to one tab, and the prompt that Run would send.
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { activeTab, notify, onChange } from "./tabs.js";

export const line = (text, className = "") => element("div", { className }, text);

// Builds a panel for a tab. A tab shows one at a time, and drops it as soon as its `holds` returns false.
export function commandPanel(tab, title) {
  const body = element("div");
  const heading = element("b", {}, title);
  const button = element("button", { type: "button", onclick: close }, "Close");
  const head = element("header", {}, heading, button);
  const section = element("section", { className: "wansprint-command", ariaLabel: title }, head, body);
  const panel = { section, heading, body, button, show, close, holds: () => true };

  function show() {
    tab.panel = panel;
    notify();
  }

  function close() {
    tab.panel = null;
    notify();
  }

  return panel;
}

function update() {
  const tab = activeTab();
  if (!tab.panel?.holds()) tab.panel = null;
  const shown = document.querySelector(".wansprint-command");
  if (shown === tab.panel?.section) return;
  shown?.remove();
  if (tab.panel) document.body.append(tab.panel.section);
}

// Packs such as Anything Everywhere change the prompt only inside their wrappers of app.queuePrompt. They add those
// after all scripts have loaded, so this one is the innermost. It keeps ComfyUI from queueing and from changing seeds.
let onRun = null;
const queuePrompt = app.queuePrompt;
app.queuePrompt = function (...args) {
  const [, batchCount] = args;
  return onRun && !batchCount ? onRun() : queuePrompt.apply(this, args);
};

// Returns the `output` and the `workflow` that Run would send, and queues nothing.
export async function promptOfRun() {
  let prompt;
  onRun = async () => (prompt = await app.graphToPrompt(app.rootGraph));
  await app.queuePrompt(0, 0).finally(() => (onRun = null));
  return prompt ?? app.graphToPrompt(app.rootGraph);
}

app.registerExtension({ name: "WanSprint.command", setup: () => onChange(update) });
