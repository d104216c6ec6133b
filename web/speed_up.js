// Runs Speed up this workflow. The server says where Optimize is needed, and this file adds and wires the nodes.
import { app } from "../../scripts/app.js";
import { commandPanel, line, promptOfRun } from "./command.js";
import { element, findNode, outermostInput, titleOf } from "./dom.js";
import { showNotices } from "./notices.js";
import { OPTIMIZE, qualityLines } from "./quality.js";
import { ask } from "./server.js";
import { activeTab } from "./tabs.js";
import { linksFrom, moveLink } from "./wiring.js";

const COMMAND = "WanSprint.SpeedUp";
const TITLE = "Speed up this workflow";
const GAP = 30;

let isRunning = false;

async function speedUp() {
  if (isRunning) return;
  isRunning = true;
  const tab = activeTab();
  const panel = commandPanel(tab, TITLE);
  let changes = [];
  try {
    const { output } = await promptOfRun();
    const { nodes, wires, notes } = await ask("/wansprint/speed_up", output);
    if (tab !== activeTab()) throw new Error("Another tab was opened meanwhile, so nothing was added.");
    const mendAll = () => wires.flatMap((input) => mend(output, input));
    const [mended, added] = await asOneChange(() => [mendAll(), addNodes(output, nodes, notes)]);
    changes = [...mended, ...added];
    panel.body.append(...resultView(mended, added, notes));
  } catch (error) {
    panel.body.append(line(error.message, "error"));
  }
  isRunning = false;
  // The panel closes when its tab starts the next job, or when a change that it lists is taken back.
  const { nodes } = tab;
  panel.holds = () => tab.nodes === nodes && changes.every(({ node, name }) => isWired(findNode(node), name));
  panel.show();
}

function resultView(mended, added, notes) {
  const list = element("div", { className: "wansprint-notices" });
  showNotices(list, [...mended, ...added]);
  const counts = [counted(added, "node"), counted(mended, "missing wire")].filter(Boolean);
  const result = counts.length ? `Added ${listed(counts)}. One Undo takes that back.` : "Nothing was added.";
  const advice = "The first run compiles for up to a minute. Choose the quality in the bar below the canvas.";
  const more = added.length ? [advice, ...qualityLines().values()] : [];
  return [line(result, "result"), list, ...[...notes, ...more].map((text) => line(text))];
}

const isWired = (node, name) => !!node?.getInputLink(node.findInputSlot(name));
const counted = ({ length }, noun) => length && (length === 1 ? `one ${noun}` : `${length} ${noun}s`);
const listed = (texts) => new Intl.ListFormat("en-GB").format(texts);
const outputOf = ({ source: [id, slot] }) => findNode(id).outputs[slot];

// One Undo takes back all that `change` does. If it fails, the workflow is loaded again as it was.
async function asOneChange(change) {
  const before = JSON.stringify(app.rootGraph.serialize());
  app.canvas.emitBeforeChange();
  try {
    return change();
  } catch (error) {
    const quietly = { checkForRerouteMigration: false, silentAssetErrors: true, showMissingModelsDialog: false };
    await app.loadGraphData(JSON.parse(before), false, false, app.extensionManager.workflow.activeWorkflow, quietly);
    throw new Error(`${error.message} The workflow is as it was.`);
  } finally {
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
}

function addNodes(prompt, nodes, notes) {
  const added = [];
  const done = new Set(); // A subgraph that is used twice is changed once.
  for (const { model, model_low, vae, clip } of nodes) {
    const isNew = (input) => input && !done.has(outputOf(input));
    const models = [model, model_low].filter(isNew);
    const wanted = models.map((input, index) => ({ ...input, name: ["model", "model_low"][index] }));
    if (isNew(vae)) wanted.push({ ...vae, name: "vae" });
    if (isNew(clip)) wanted.push({ ...clip, name: "clip" });
    for (const input of wanted) done.add(outputOf(input));
    const off = models.map(({ source: [id, slot] }) => turnedOffAfter(findNode(id), slot)).find(Boolean);
    if (off) notes.push(`${off.title} #${off.id} is bypassed or muted. Turn it on.`);
    else if (models.length) added.push(insert(prompt, wanted));
  }
  return added;
}

// Finds a bypassed or muted Optimize after an output. The prompt omits it, and a second one would clash with it.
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

// Adds an Optimize node. Each of `inputs` is named as one of its inputs, and as the matching output.
function insert(prompt, inputs) {
  const [first] = inputs[0].source;
  const { graph } = findNode(first);
  const node = LiteGraph.createNode(OPTIMIZE);
  node.pos = freePlace(graph, node.size, findNode(first));
  graph.add(node);
  // Anything Everywhere would fill its empty inputs, perhaps from a node after it.
  if (node.properties.ue_properties) node.properties.rejects_ue_links = true;
  for (const input of inputs) passThrough(prompt, node, input);
  const path = first.split(":").slice(0, -1);
  const inside = path.length ? `, in ${titleOf(path.join(":"))}` : "";
  const text = `takes ${listed(inputs.map(({ file }) => file))}${inside}.`;
  return { node: [...path, node.id].join(":"), name: "model", level: "info", text };
}

// Wires a source to the node, and all that took that source, but for `others`, to the node's output.
function passThrough(prompt, node, input) {
  const [id, slot] = input.source;
  const output = node.findOutputSlot(input.name);
  const kept = new Set(input.others.map(findNode));
  const unwired = unwiredTakers(prompt, input.source).filter((taker) => taker.node.graph === node.graph);
  // A node that broadcasts the source can broadcast our output in its place, unless some takers must keep the source.
  const links = linksFrom(findNode(id), slot).map((link) => [link, node.graph.getNodeById(link.target_id)]);
  const isBroadcast = links.some(([, target]) => isBroadcaster(target));
  const isRelayed = isBroadcast && !unwired.some((taker) => input.others.includes(taker.id));
  for (const [link, target] of links) {
    const moves = isBroadcaster(target) ? isRelayed : !kept.has(target);
    if (moves && !moveLink(link, node, output)) throw refused(target, node);
  }
  for (const taker of unwired) {
    if (isRelayed || input.others.includes(taker.id)) continue;
    if (!node.connect(output, taker.node, taker.node.findInputSlot(taker.name))) throw refused(taker.node, node);
  }
  wire(node, input);
}

const refused = (target, node) =>
  new Error(`${target?.title ?? "The subgraph's output"} refused the wire from ${node.title}.`);
const isBroadcaster = (node) =>
  node && !node.subgraph && !node.outputs?.length && !node.constructor.nodeData?.output_node;

// Returns the inputs that take a source in the prompt although they have no wire, as with Anything Everywhere.
function unwiredTakers(prompt, [source, slot]) {
  return Object.entries(prompt).flatMap(([id, { inputs }]) => {
    const names = Object.keys(inputs).filter((name) => inputs[name]?.[0] === source && inputs[name][1] === slot);
    return names.map((name) => ({ id, ...outermostInput(id, name) })).filter(({ node, link }) => node && !link);
  });
}

// Adds a wire that an Optimize node lacks. In a subgraph that is used twice, it is there already the second time.
function mend(prompt, input) {
  const node = findNode(input.node);
  if (isWired(node, input.name)) return [];
  if (input.others) passThrough(prompt, node, input);
  else wire(node, input);
  return [{ node: input.node, name: input.name, level: "info", text: `now takes ${input.file} at ${input.name}.` }];
}

function wire(node, { name, source: [id, slot] }) {
  const place = node.findInputSlot(name);
  if (!findNode(id).connect(slot, node, place) || node.getInputNode(place) !== findNode(id)) {
    throw new Error(`${titleOf(id)} cannot be wired to the input ${name} of ${node.title}.`);
  }
  // Otherwise the next run would number the nodes anew, and that would be a second step to undo.
  node.graph.updateExecutionOrder();
}

// Returns the free position nearest to the right of `near`. It covers no node or group title, so nothing has to move.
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
});
