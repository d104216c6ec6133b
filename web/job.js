// Shows the open tab's job bar: one sentence on its last job, what needs attention, and the quality. Unfolded, it says
// where the time went. It is docked below the canvas, so it covers nothing.
import { app } from "../../scripts/app.js";
import { element, figure, goTo, isActive } from "./dom.js";
import { noticesOf, showNotices } from "./notices.js";
import { chosenQualities, optimizeIds, qualityLines, setQuality } from "./quality.js";
import { numberColumn, shareColumn, sortableTable, textColumn } from "./table.js";
import { activeTab, isEarlier, isWaiting, onChange } from "./tabs.js";

const SETTING = "WanSprint.Job.ShowTimes";
const COMMAND = "WanSprint.ShowTimes";
const NAME = "Last job and quality";
const SECONDS = numberColumn("Seconds", "seconds", (seconds, row) => (row.cached ? "cached" : seconds.toFixed(2)));
const OUTCOMES = {
  running: () => "The job is running.",
  success: (seconds) => `The job took ${figure(seconds)} s.`,
  error: (seconds) => `The job failed after ${figure(seconds)} s.`,
  cancelled: (seconds) => `The job was cancelled after ${figure(seconds)} s.`,
  disconnected: () => "There is no connection to the server.",
  lost: () => "The server restarted, and the job did not finish.",
};

const noticeList = () => element("div", { className: "wansprint-notices" });
const sentence = element("button", { type: "button", ariaExpanded: "false", onclick: () => setFolded(!body.hidden) });
const progress = noticeList();
const quality = element("select", { ariaLabel: "Quality", onchange: () => setQuality(quality.value) });
const chooser = element("label", {}, "Quality ", quality);
const close = element("button", { type: "button", ariaLabel: "Close", onclick: () => setShown(false) }, "×");
const header = element("header", {}, element("strong", {}, "WanSprint"), sentence, progress, chooser, close);
const notices = noticeList();
const stages = element("div");
const advice = noticeList();
const choices = element("div", { className: "wansprint-qualities" });
const nodes = element("div");
const details = element("details", {}, element("summary", {}, "Details"), nodes);
const body = element("article", { hidden: true }, stages, element("div", {}, advice, choices), details);
const bar = element("section", { className: "wansprint-job", ariaLabel: NAME }, header, notices, body);

const stageOrder = {};
const nodeOrder = { key: "seconds", descending: true };
// Records for each job whether the user has closed or opened the bar. A job's end is a new object, so it shows again.
const userChoices = new WeakMap();
let timesShown;

function setShown(isShown) {
  userChoices.set(activeTab().job ?? activeTab().nodes, isShown);
  update();
}

function setFolded(isFolded) {
  body.hidden = isFolded;
  sentence.ariaExpanded = String(!isFolded);
}

// Says how the last job went, or else what the chosen quality does.
function sentenceOf(tab, job, qualities) {
  if (isWaiting(tab)) return "The job is waiting in the queue.";
  const chosen = [...qualities].filter(([id]) => isActive(id));
  const lines = [...new Set(chosen.map(([, name]) => qualityLines().get(name)))].join(" ");
  if (!job) return lines || "There is no job to sum up.";
  const result = job.summary ?? OUTCOMES[job.outcome](job.seconds);
  const isOutdated = job.summary && chosen.some(([id]) => isEarlier(tab, id));
  return isOutdated ? `${lines} Earlier: ${result}` : result;
}

function showQuality(qualities) {
  const chosen = new Set(qualities.values());
  chooser.hidden = choices.hidden = !chosen.size;
  if (!chosen.size) return;
  const lines = [...qualityLines()];
  const [only] = chosen.size === 1 ? chosen : [];
  if (!quality.length) quality.append(...lines.map(([name, title]) => Object.assign(new Option(name), { title })));
  if (quality.value !== only) quality.value = only;
  choices.replaceChildren(...lines.map(([name, text]) => element(chosen.has(name) ? "strong" : "span", {}, text)));
}

function showTimes(job) {
  const table = (title, rows, order) => {
    const leading = rows.map((row) => ({ ...row, share: row.seconds / job.seconds, onclick: () => goTo(row.node) }));
    return rows.length ? [sortableTable([textColumn(title, "name"), SECONDS, shareColumn], leading, order)] : [];
  };
  const byNode = (job.times ?? []).map((row) => ({ ...row, name: `${row.title} #${row.node}` }));
  stages.replaceChildren(...table("Stage", job.stages ?? [], stageOrder));
  nodes.replaceChildren(...table("Node", byNode, nodeOrder));
  details.hidden = !byNode.length;
  const tips = job.advice ? [{ ...job.advice, level: "info" }] : [];
  showNotices(advice, tips, ({ text }) => `What would help most: ${text}`);
}

function update() {
  const tab = activeTab();
  // A comparison with stock has its result in a panel of its own.
  const job = isWaiting(tab) || tab.job?.against_stock ? null : tab.job;
  const found = tab.job?.against_stock && tab.panel ? [] : noticesOf(tab);
  const hasNews = (job && (job.outcome !== "running" || found.length > 0)) || optimizeIds().length > 0;
  const showsItself = hasNews && app.extensionManager.setting.get(SETTING);
  if (!(userChoices.get(tab.job ?? tab.nodes) ?? showsItself)) return bar.remove();
  const qualities = chosenQualities();
  const text = sentenceOf(tab, job, qualities);
  if (sentence.textContent !== text) sentence.textContent = text;
  const isProgress = ({ level }) => level === "progress";
  showNotices(progress, found.filter(isProgress), (notice) => notice.text);
  showNotices(notices, found.filter((notice) => !isProgress(notice)));
  showQuality(qualities);
  if (timesShown !== job) showTimes(job ?? {});
  timesShown = job;
  if (!bar.isConnected) app.bodyBottom.append(bar);
}

function open() {
  setFolded(false);
  setShown(true);
}

app.registerExtension({
  name: "WanSprint.job",
  settings: [
    { id: SETTING, name: "Show the bar with the last job and the quality", type: "boolean", defaultValue: true },
  ],
  commands: [{ id: COMMAND, label: NAME, function: open }],
  menuCommands: [{ path: ["WanSprint"], commands: [COMMAND] }],
  setup: () => onChange(update),
});
