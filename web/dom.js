// Builds elements and finds nodes for the status boxes and the panels. Text is never parsed as HTML.
import { app } from "../../scripts/app.js";

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Formats a number with three digits, as the server does.
export function figure(value) {
  if (!value) return "–";
  return value.toFixed(value >= 100 ? 0 : value >= 10 ? 1 : value >= 1 ? 2 : 3);
}

// Returns the nodes on the path that an id such as "12:7" takes through subgraphs, or none if the node is gone.
export function nodesOnPath(id) {
  const nodes = [];
  for (const part of String(id).split(":")) {
    nodes.push((nodes.length ? nodes.at(-1)?.subgraph : app.rootGraph)?.getNodeById(part));
  }
  return nodes.at(-1) ? nodes : [];
}

export const findNode = (id) => nodesOnPath(id).at(-1);
export const titleOf = (id) => findNode(id)?.title ?? `Node ${id}`;
// Tells whether a node is neither bypassed nor muted.
export const isActive = (id) => nodesOnPath(id).every((node) => node.mode === LiteGraph.ALWAYS);

// Follows a node's input outwards for as long as a subgraph's own input feeds it. Returns the `node` where that ends,
// the `name` of its input, and the `link` into that, if it has one.
export function outermostInput(id, name) {
  for (const node of nodesOnPath(id).reverse()) {
    // A subgraph's node answers getInputLink with a link inside it.
    const link = node.graph.links.get(node.inputs.find((input) => input.name === name)?.link);
    if (!link?.originIsIoNode) return { node, name, link };
    name = node.graph.inputs[link.origin_slot].name;
  }
}

// Shows the node at full size, high enough to clear a command's panel.
export async function goTo(id) {
  const { canvas } = app;
  const path = nodesOnPath(id);
  const node = path.at(-1);
  if (!node) return;
  if (canvas.graph !== node.graph) {
    if (path.length > 1) canvas.openSubgraph(node.graph, path.at(-2));
    else canvas.setGraph(node.graph);
    // ComfyUI sets the view of a graph that it has opened, a frame or two later.
    for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
  }
  const { width, height } = canvas.canvas.getBoundingClientRect();
  const top = Math.max(130, height / 5);
  Object.assign(canvas.ds, { scale: 1, offset: [(width - node.size[0]) / 2 - node.pos[0], top - node.pos[1]] });
  canvas.selectNode(node);
  canvas.setDirty(true, true);
}

document.head.append(element("link", { rel: "stylesheet", href: new URL("wansprint.css", import.meta.url).href }));
