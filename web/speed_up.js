// The command Speed up this workflow. The server says where Optimize is needed; this adds the nodes and wires them.
import { app } from "../../scripts/app.js";
import { ask, commandPanel, line } from "./command.js";
import { element, findNode, nameOf } from "./dom.js";
import { showNotices } from "./notices.js";
import { activeTab, onChange } from "./tabs.js";

const COMMAND = "WanSprint.SpeedUp";
const TITLE = "Speed up this workflow";
const OPTIMIZE = "WanSprintOptimize";
const GAP = 30;
const VAE_SLOT = 2;

const { panel, body } = commandPanel(TITLE, () => panel.remove());
// The panel tells of this tab, and gives way to its next job.
let shownFor = null;
let isRunning = false;

async function speedUp() {
  if (isRunning) return;
  isRunning = true;
  try {
    body.replaceChildren(...(await run()));
  } catch (error) {
    body.replaceChildren(line(error.message, "error"));
  }
  isRunning = false;
  shownFor = activeTab().nodes;
  document.body.append(panel);
}

async function run() {
  const [tab, { output }] = [activeTab(), await app.graphToPrompt()];
  const { nodes, notes } = await ask("/wansprint/speed_up", output);
  if (tab !== activeTab()) throw new Error("Another tab was opened meanwhile, so nothing was added.");
  const added = [];
  const done = new Set(); // a subgraph that is used twice is changed once
  app.canvas.emitBeforeChange();
  try {
    for (const inputs of nodes) {
      const isNew = (input) => input && !done.has(outputOf(input));
      const [models, vae] = [[inputs.model, inputs.model_low].filter(isNew), [inputs.vae].filter(isNew)];
      const wanted = [...models, ...vae.map((input) => ({ ...input, number: VAE_SLOT }))];
      for (const input of wanted) done.add(outputOf(input));
      const off = models.map(({ source: [id, slot] }) => turnedOffAfter(findNode(id), slot)).find(Boolean);
      if (off) notes.push(`${off.title} #${off.id} is bypassed or muted. Turn it on.`);
      else if (models.length) added.push(insert(wanted));
    }
  } finally {
    // Else the next run would number the nodes anew, and that would be a second step to undo.
    for (const { node } of added) findNode(node).graph.updateExecutionOrder();
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
  const list = element("div", { className: "wansprint-notices" });
  showNotices(list, added);
  const count = added.length === 1 ? "one node" : `${added.length} nodes`;
  const result = added.length ? `Added ${count}. One Undo takes that back.` : "Nothing was added.";
  const advice = added.length ? [line("The first run compiles for up to a minute.")] : [];
  return [line(result, "result"), list, ...notes.map((text) => line(text)), ...advice];
}

const outputOf = ({ source: [id, slot] }) => findNode(id).outputs[slot];
const linksFrom = (node, slot) => [...(node.outputs[slot].links ?? [])].map((id) => node.graph.links.get(id));

// The prompt does not show such a node, and a second one would clash with it once it is on.
function turnedOffAfter(source, slot) {
  const found = new Set(linksFrom(source, slot).map((link) => source.graph.getNodeById(link.target_id)));
  for (const node of found) {
    if (node?.comfyClass === OPTIMIZE && node.mode !== LiteGraph.ALWAYS) return node;
    node?.outputs.forEach(({ type }, each) => {
      const links = ["MODEL", "*"].includes(type) ? linksFrom(node, each) : [];
      for (const link of links) found.add(source.graph.getNodeById(link.target_id));
    });
  }
}

// `inputs` are for `model`, `model_low` and `vae`, which have the same numbers as the outputs.
function insert(inputs) {
  const sources = inputs.map(({ source: [id] }) => findNode(id));
  const [{ graph }, node] = [sources[0], LiteGraph.createNode(OPTIMIZE)];
  node.pos = freePlace(graph, node.size, sources[0]);
  graph.add(node);
  inputs.forEach(({ source: [, slot], others, number: own }, index) => {
    const [source, number] = [sources[index], own ?? index];
    const kept = new Set(others.map(findNode));
    const links = linksFrom(source, slot).filter((link) => !kept.has(graph.getNodeById(link.target_id)));
    for (const { target_id, target_slot, targetIsIoNode, parentId } of links) {
      if (targetIsIoNode) graph.outputs[target_slot].connect(node.outputs[number], node, parentId);
      else node.connect(number, graph.getNodeById(target_id), target_slot, parentId);
    }
    source.connect(slot, node, number);
  });
  const path = inputs[0].source[0].split(":").slice(0, -1);
  const inside = path.length ? `, in ${nameOf(path.join(":"))}` : "";
  const text = `takes ${new Intl.ListFormat("en-GB").format(inputs.map(({ file }) => file))}${inside}.`;
  return { node: [...path, node.id].join(":"), level: "info", text };
}

// The nearest place to the right of `near` where it covers no node or group's title. No node of the user's is moved.
function freePlace(graph, [width, height], near) {
  const above = LiteGraph.NODE_TITLE_HEIGHT + GAP;
  const titles = graph.groups.map(({ pos: [x, y], size }) => ({ pos: [x, y + above - GAP], size: [size[0], 0] }));
  const around = ({ pos: [x, y], size }) => [x - GAP, y - above, x + size[0] + GAP, y + size[1] + above];
  const boxes = [...graph.nodes, ...titles].map(around);
  const wanted = [near.pos[0] + near.size[0] + GAP, near.pos[1]];
  const edges = (size, i) => [wanted[i], ...boxes.flatMap((box) => [box[i] - size, box[i + 2]])];
  const [xs, ys] = [width, height].map(edges);
  const distance = ([x, y]) => Math.hypot(x - wanted[0], y - wanted[1]);
  const places = xs.flatMap((x) => ys.map((y) => [x, y])).sort((a, b) => distance(a) - distance(b));
  const covers = (x, y, box) => x + 1 < box[2] && box[0] + 1 < x + width && y + 1 < box[3] && box[1] + 1 < y + height;
  return places.find(([x, y]) => !boxes.some((box) => covers(x, y, box)));
}

app.registerExtension({
  name: "WanSprint.speedUp",
  commands: [{ id: COMMAND, label: TITLE, function: speedUp }],
  menuCommands: [{ path: ["WanSprint"], commands: [COMMAND] }],
  getCanvasMenuItems: () => [{ content: TITLE, callback: speedUp }],
  setup: () => onChange(() => shownFor !== activeTab().nodes && panel.remove()),
});
