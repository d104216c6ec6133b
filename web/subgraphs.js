// Shows above a subgraph's node what needs attention inside it. It lies over the canvas, so it changes no node's size
// and can be read at any zoom.
import { app } from "../../scripts/app.js";
import { element, nodesOnPath } from "./dom.js";
import { noticesOf, showNotices } from "./notices.js";
import { activeTab, onChange } from "./tabs.js";

const MAX_SHOWN = 3;
const MIN_WIDTH = 320;
const GAP = 4;
// Tabs and buttons hide this many pixels at the top of the canvas. A list that would reach them goes below its node.
const TOOLBARS = 90;

const layer = element("div", { className: "wansprint-subgraphs" });
const lists = new Map();

function update() {
  const inside = new Map();
  for (const notice of noticesOf(activeTab())) {
    for (const host of nodesOnPath(notice.node).slice(0, -1)) inside.set(host, [...(inside.get(host) ?? []), notice]);
  }
  for (const [host, list] of lists) {
    if (inside.has(host)) continue;
    lists.delete(host);
    list.remove();
  }
  for (const [host, notices] of inside) {
    if (!lists.has(host)) lists.set(host, layer.appendChild(element("div", { className: "wansprint-notices" })));
    // Progress comes last, and is never the one left out.
    const shown = notices.filter(({ level }, place) => place < MAX_SHOWN || level === "progress");
    showNotices(lists.get(host), shown, ({ text }) => text);
  }
  place();
}

function place() {
  const { graph, ds } = app.canvas;
  for (const [host, list] of lists) {
    list.hidden = host.graph !== graph;
    const left = host.pos[0] + ds.offset[0];
    const top = host.pos[1] - LiteGraph.NODE_TITLE_HEIGHT + ds.offset[1];
    list.style.width = `${Math.max(MIN_WIDTH, host.size[0] * ds.scale)}px`;
    const above = top * ds.scale - GAP - list.offsetHeight;
    const below = (host.pos[1] + host.size[1] + ds.offset[1]) * ds.scale + GAP;
    list.style.translate = `${left * ds.scale}px ${above < TOOLBARS ? below : above}px`;
  }
}

app.registerExtension({
  name: "WanSprint.subgraphs",
  setup() {
    app.canvas.canvas.parentElement.append(layer);
    const draw = app.canvas.onDrawForeground;
    app.canvas.onDrawForeground = function (...args) {
      place();
      return draw?.apply(this, args);
    };
    onChange(update);
  },
});
