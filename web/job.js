// After a prompt that holds a WanSprint node, a panel with the time of each of its nodes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, figure } from "./dom.js";
import { numberColumn, shareColumn, sortableTable, textColumn } from "./table.js";

const SETTING = "WanSprint.Job.ShowTimes";
const COMMAND = "WanSprint.ShowTimes";
const COLUMNS = [
  textColumn("Node", "name"),
  numberColumn("Seconds", "seconds", (seconds, row) => (row.cached ? "cached" : seconds.toFixed(2))),
  shareColumn,
];

const order = { key: "seconds", descending: true };
const title = element("summary", {}, "No prompt with a WanSprint node has run yet.");
const holder = element("div");
const close = element("button", { type: "button", ariaLabel: "Close", onclick: () => panel.remove() }, "×");
const note = element("p", {}, "A sampler's time includes loading and compiling its model.");
const details = element("details", { open: true }, title, holder, note);
const panel = element("section", { className: "wansprint-job", ariaLabel: "Time of each node" }, details, close);

function onJob({ seconds, times, against_stock }) {
  const rows = times.map((row) => ({ ...row, name: `${row.title} #${row.node}`, share: row.seconds / seconds }));
  title.textContent = `WanSprint: the job took ${figure(seconds)} s`;
  holder.replaceChildren(sortableTable(COLUMNS, rows, order));
  // A comparison with stock has a panel of its own.
  if (app.extensionManager.setting.get(SETTING) && !against_stock) document.body.append(panel);
}

app.registerExtension({
  name: "WanSprint.job",
  settings: [{ id: SETTING, name: "Show each node's time after a prompt", type: "boolean", defaultValue: true }],
  commands: [{ id: COMMAND, label: "Time of each node", function: () => document.body.append(panel) }],
  menuCommands: [{ path: ["WanSprint"], commands: [COMMAND] }],
  setup() {
    api.addEventListener("wansprint.job", ({ detail }) => onJob(detail));
  },
});
