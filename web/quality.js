// Reads and sets the quality of the open workflow's Optimize nodes, however deep in subgraphs they are.
import { app } from "../../scripts/app.js";
import { outermostInput } from "./dom.js";

export const OPTIMIZE = "WanSprintOptimize";

// Returns the ids that the Optimize nodes have in a prompt.
export function optimizeIds(graph = app.rootGraph, path = []) {
  return graph.nodes.flatMap((node) => {
    if (node.subgraph) return optimizeIds(node.subgraph, [...path, node.id]);
    return node.comfyClass === OPTIMIZE ? [[...path, node.id].join(":")] : [];
  });
}

// Returns the widget that sets a node's quality. It may be on a subgraph's node, and there is none if a wire sets it.
function widgetOf(id) {
  const { node, name, link } = outermostInput(id, "quality");
  return link ? undefined : node.widgets?.find((widget) => widget.name === name);
}

// Maps each Optimize node's id to its quality.
export function chosenQualities() {
  const found = optimizeIds().map((id) => [id, widgetOf(id)?.value]);
  return new Map(found.filter(([, quality]) => quality));
}

export function setQuality(quality) {
  app.canvas.emitBeforeChange();
  for (const widget of optimizeIds().map(widgetOf).filter(Boolean)) {
    widget.value = quality;
    widget.callback?.(quality);
  }
  app.canvas.emitAfterChange();
  app.canvas.setDirty(true, true);
}

// Maps each quality to its line in the widget's tooltip, which says what it gains and what it costs.
export function qualityLines() {
  const [, { tooltip }] = LiteGraph.registered_node_types[OPTIMIZE].nodeData.input.optional.quality;
  return new Map(tooltip.split("\n").map((text) => [text.split(" ")[0].toLowerCase(), text]));
}
