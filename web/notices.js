// Lists a job's errors, warnings and progress as buttons that lead to their nodes.
import { element, findNode, goTo, isActive, titleOf } from "./dom.js";
import { isWaiting } from "./tabs.js";

const URGENT = ["error", "warning", "progress"];

// Returns a tab's notices, the worst first. Each has its `node`, `level` and `text`.
export function noticesOf(tab) {
  const { nodes, job } = tab;
  if (isWaiting(tab)) return [];
  const said = [...nodes].flatMap(([node, { lines }]) => lines.map((line) => ({ ...line, node })));
  // A sampler that fails for one of our nodes repeats that node's words.
  const isSaid = job?.error && said.some(({ level, text }) => level === "error" && job.error.text.includes(text));
  if (job?.error && !isSaid) said.push({ ...job.error, level: "error" });
  // A node that was never on the canvas has an id of another form. Those of a comparison only repeat what is said.
  const isAdded = (node) => !/^[\d:]+$/.test(node) && !job?.against_stock;
  const current = said.filter(({ node }) => (findNode(node) ? isActive(node) : isAdded(node)));
  return URGENT.flatMap((level) => current.filter((line) => line.level === level));
}

// Buttons are kept while their text changes, or a click on a running clock would be lost.
export function showNotices(list, notices, label = ({ node, text }) => `${titleOf(node)}: ${text}`) {
  while (list.children.length > notices.length) list.lastChild.remove();
  notices.forEach((notice, place) => {
    const button = list.children[place] ?? list.appendChild(element("button", { type: "button" }));
    const text = label(notice);
    if (button.textContent !== text) button.textContent = text;
    Object.assign(button, { className: notice.level, onclick: () => goTo(notice.node) });
  });
}
